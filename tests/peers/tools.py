"""Checks StarDB with PostgreSQL's own tools: psql's describe commands, pgbench, and TLS for clients and peers."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg

from . import servers
from .benchmark.systems import COLUMNS, INSERT_SCRIPT, LOCATION

SCHEMA = f"""
    CREATE STREAM live ({COLUMNS}, {LOCATION}) WITH (retention = '1 day');
    CREATE TABLE zones (name varchar(20) PRIMARY KEY, geom geography);
    CREATE CONTINUOUS QUERY total AS SELECT Count() FROM live SYNC 1 minute"""
# Each command, and something that it must print.
DESCRIPTIONS = {
    r"\d": "public|total|materialized view|star",
    r"\d+": "public|zones|table|star|permanent|heap|0 bytes|",
    r"\dt": "public|live|table|star\npublic|zones|table|star",
    r"\dt+": "public|live|table|star|permanent|heap",
    r"\dm": "public|total|materialized view|star",
    r"\di": "public|zones_pkey|index|star|zones",
    r"\l": "star|star|UTF8",
    r"\dn": "public|star",
    r"\du": "star|Superuser",
    r"\df st_x": "pg_catalog|st_x|double precision|geometry|func",
    r"\d live": "loc|geometry(Point,4326)|||generated always as (ST_Point(lon, lat, 4326)) stored",
    r"\d+ live": "time|timestamp with time zone||not null||plain",
    r"\d+ zones": "name|character varying(20)||not null|",
    r"\d+ total": "count|bigint",
    "SELECT f_table_name, type, auth_name FROM geometry_columns JOIN spatial_ref_sys USING (srid)": "live|POINT|EPSG",
}


def run(program: str, where: str, *arguments: str, script: str = "") -> str:
    command = [str(servers.postgres_programs() / program), *arguments, where]
    done = subprocess.run(command, input=script, text=True, capture_output=True)
    return done.stdout + done.stderr


def expect(wanted: str, printed: str) -> None:
    if wanted not in printed or "ERROR" in printed:
        sys.exit(f"expected {wanted!r} in:\n{printed}")


def check_peers(binary: Path, folder: str) -> None:
    """Two nodes whose certificates one authority has signed make a cluster, and one that trusts another does not."""

    def issue(name: str, *more: str) -> None:
        files = ["-subj", f"/CN={name}", "-keyout", f"{folder}/{name}.key", "-out", f"{folder}/{name}.pem"]
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", *files, *more]
        subprocess.run(["openssl", *request], check=True, capture_output=True)

    def flags(peer: str, authority: str) -> list[str]:
        files = ["--tls-cert", f"{folder}/node.pem", "--tls-key", f"{folder}/node.key"]
        return [*files, "--peer", peer, "--peer-secret", "shared", "--peer-ca", f"{folder}/{authority}.pem"]

    issue("authority")
    issue("stranger")
    leaf = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=critical,CA:FALSE"]
    issue("node", "-CA", f"{folder}/authority.pem", "-CAkey", f"{folder}/authority.key", *leaf)
    first, second, third = (f"127.0.0.1:{servers.free_port()}" for _ in range(3))
    with (
        servers.stardb(binary, *flags(first, "authority")) as founder,
        servers.stardb(binary, *flags(second, "authority"), "--join", first),
        servers.stardb(binary, *flags(third, "stranger")) as wary,
    ):
        for server, action, wanted in [(founder, ["list"], "follower"), (wary, ["join", first], "UnknownIssuer")]:
            client = ["--host", "127.0.0.1", "--port", str(server.port), "--tls-ca", f"{folder}/authority.pem"]
            done = subprocess.run([binary, "node", *action, *client], text=True, capture_output=True)
            expect(wanted, done.stdout + done.stderr)
        for mode, host, authority, wanted in [
            ("require", "localhost", None, "leader"),
            ("require", "127.0.0.1", "stranger", "UnknownIssuer"),
            ("verify-ca", "localhost", "authority", "leader"),
            ("verify-full", "localhost", "authority", "not valid for name"),
        ]:
            variables = {"PGSSLMODE": mode, "PGHOST": host, "PGPORT": str(founder.port)}
            variables |= {"PGSSLROOTCERT": f"{folder}/{authority}.pem"} if authority else {}
            done = subprocess.run([binary, "node", "list"], env=variables, text=True, capture_output=True)
            expect(wanted, done.stdout + done.stderr)


def check_binding_and_cancel(where: str) -> None:
    run("psql", where, "-X", "-c", "CREATE USER bound PASSWORD 'secret'")
    with psycopg.connect(where, user="bound", password="secret", channel_binding="require") as connection:
        # It raises if the server ends the request's connection without closing TLS.
        connection.cancel_safe()


def main(binary: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        key, certificate = f"{folder}/key.pem", f"{folder}/certificate.pem"
        request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=127.0.0.1"]
        subprocess.run(["openssl", *request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        with servers.stardb(binary, "--tls-cert", certificate, "--tls-key", key) as server:
            where = f"host=127.0.0.1 port={server.port} user=star sslmode=verify-full sslrootcert={certificate}"
            expect("SSL connection", run("psql", where, "-XAt", "-c", SCHEMA, "-c", r"\conninfo"))
            for command, wanted in DESCRIPTIONS.items():
                expect(wanted, run("psql", where, "-XAt", "-c", command))
            load = ["-n", "-M", "prepared", "-c", "4", "-t", "50", "-f", "-"]
            expect("processed: 200/200", run("pgbench", where, *load, script=INSERT_SCRIPT))
            expect(
                "200",
                run("psql", where, "-XAt", "-c", "SELECT Count() FROM live WHERE loc INSIDE bbox(-75, 40, -73, 41)"),
            )
            check_binding_and_cancel(where)
        check_peers(binary, folder)
    print(f"psql's {len(DESCRIPTIONS)} descriptions, pgbench and TLS work")


main(Path(sys.argv[1]))
