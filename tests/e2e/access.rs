//! Who gets in, and what they may do.

use std::os::unix::fs::PermissionsExt;

use futures::TryStreamExt;
use tokio_postgres::AsyncMessage;

use crate::cluster::{Cluster, eventually};
use crate::server::{Client, Server, sqlstate, stardb};

#[test]
fn off_loopback_the_server_needs_a_password() {
    let refused = stardb().args(["serve", "--in-memory", "--listen", "0.0.0.0:0"]).output().unwrap();
    assert!(!refused.status.success());
    assert!(String::from_utf8_lossy(&refused.stderr).contains("a password is needed"));
}

#[tokio::test]
async fn users_have_their_own_passwords_and_rights() {
    let mut server = Server::start(&["--password", "s3cret", "--clock", "manual"]);
    assert_eq!(sqlstate(Client::connect(server.port, "star", "wrong").await), "28P01");
    let setup = "CREATE STREAM s (n int); CREATE USER reader PASSWORD 'pässword' READ ONLY; CREATE USER writer WITH PASSWORD 'pen'";
    Client::connect(server.port, "star", "s3cret").await.unwrap().rows(setup).await;
    server.crash();

    assert_eq!(sqlstate(Client::connect(server.port, "reader", "s3cret").await), "28P01");
    let administrator = Client::connect(server.port, "anyone", "s3cret").await.unwrap();
    let reader = Client::connect(server.port, "reader", "pässword").await.unwrap();
    let writer = Client::connect(server.port, "writer", "pen").await.unwrap();
    writer.rows("INSERT INTO s VALUES (1)").await;
    assert_eq!(reader.rows("SELECT current_user, Count() FROM s; LISTEN c").await, ["reader|1"]);
    for sql in [
        "INSERT INTO s VALUES (2)",
        "SET default_transaction_read_only = off; TRUNCATE s",
        "COPY s FROM STDIN",
        "CREATE CONTINUOUS QUERY q AS SELECT 1 SYNC 1 minute",
        "PREPARE p AS INSERT INTO s VALUES (2); EXECUTE p",
        "SELECT star.set_clock('2030-01-01')",
        "SELECT pg_notify('c', 'forged')",
        "ALTER USER reader READ WRITE",
        "ALTER USER writer PASSWORD 'mine'",
    ] {
        assert_eq!(sqlstate(reader.try_rows(sql).await), "42501", "{sql}");
    }
    assert_eq!(sqlstate(writer.try_rows("CREATE USER another PASSWORD 'x'").await), "42501");
    assert_eq!(
        reader.rows("SELECT rolname, rolpassword FROM pg_roles ORDER BY 1").await,
        ["reader|NULL", "star|NULL", "writer|NULL"]
    );

    reader.rows("ALTER USER reader PASSWORD 'new'").await;
    assert!(Client::connect(server.port, "reader", "new").await.is_ok());
    administrator.rows("ALTER USER writer READ ONLY; DROP USER reader").await;
    assert_eq!(sqlstate(writer.try_rows("INSERT INTO s VALUES (3)").await), "42501");
    assert_eq!(sqlstate(reader.try_rows("SELECT * FROM s").await), "28000");
    assert_eq!(sqlstate(Client::connect(server.port, "reader", "new").await), "28P01");
}

#[tokio::test]
async fn an_open_change_to_a_user_undoes_no_later_one() {
    for nodes in [1, 2] {
        let cluster = Cluster::with_manual_clock(nodes);
        let admin = cluster.client_of(nodes).await;
        let port = cluster.nodes[0].port;
        admin.rows("CREATE TABLE t (n int)").await;
        for (user, order, state) in [("bob", "DROP USER bob", "28000"), ("eve", "ALTER USER eve READ ONLY", "40001")] {
            admin.rows(&format!("CREATE USER {user} PASSWORD 'old'")).await;
            let connect = async || Client::connect(port, user, "old").await.unwrap();
            let changing = connect().await;
            let writing = connect().await;
            changing.rows(&format!("BEGIN; ALTER USER {user} PASSWORD 'new'")).await;
            writing.rows("BEGIN; INSERT INTO t VALUES (1)").await;
            admin.rows(order).await;
            cluster.client_of(1).await.rows("SELECT 1").await;
            assert_eq!(sqlstate(changing.try_rows("COMMIT").await), state);
            assert_eq!(sqlstate(writing.try_rows("COMMIT").await), state.replace("40001", "42501"));
        }
        assert_eq!(admin.rows("SELECT rolname FROM pg_roles ORDER BY 1; TABLE t").await, ["eve", "star"]);
        assert_eq!(sqlstate(Client::connect(port, "eve", "new").await), "28P01");
    }
}

#[tokio::test]
async fn a_dropped_user_gets_nothing_more_even_if_the_name_is_used_again() {
    for nodes in [1, 2] {
        let cluster = Cluster::with_manual_clock(nodes);
        let admin = cluster.client_of(1).await;
        admin
            .rows("CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q AS SELECT n FROM s; CREATE USER u PASSWORD 'x'")
            .await;
        let connect = async || Client::connect(cluster.nodes[nodes - 1].port, "u", "x").await.unwrap();
        let (mut listening, mut bare, copying, sleeping, holding) =
            tokio::join!(connect(), connect(), connect(), connect(), connect());
        listening.rows("LISTEN q").await;
        bare.rows("SELECT Istream(n) FROM s").await;
        holding.rows("DECLARE c CURSOR WITH HOLD FOR SELECT 1").await;
        let copy = copying.copy_out("COPY (SELECT Istream(n) FROM s) TO STDOUT").await.unwrap();
        let drop_user = async {
            let watcher = cluster.client_of(nodes).await;
            eventually(&watcher, "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT pg_sleep%'", &["1"])
                .await;
            admin.rows("DROP USER u; CREATE USER u PASSWORD 'y'").await;
            admin.rows("INSERT INTO s VALUES (1)").await;
        };
        assert_eq!(sqlstate(tokio::join!(sleeping.try_rows("SELECT pg_sleep(600)"), drop_user).0), "28000");
        assert_eq!(sqlstate(std::pin::pin!(copy).try_next().await), "28000");
        assert_eq!(sqlstate(holding.try_rows("FETCH c").await), "28000");
        for client in [&mut listening, &mut bare] {
            while let Some(message) = client.messages.recv().await {
                assert!(!matches!(message, AsyncMessage::Notification(_)), "{message:?}");
            }
        }
    }
}

#[tokio::test]
async fn a_verifier_that_is_costly_to_check_is_refused() {
    let server = Server::with_manual_clock();
    let client = server.connect().await;
    let key = format!("{}=", "A".repeat(43));
    for (iterations, salt, state) in
        [(2_000_000_000, 4, "22023"), (4096, 4000, "22023"), (0, 4, "22023"), (100_000, 4, "")]
    {
        let sql = format!("CREATE USER u PASSWORD 'SCRAM-SHA-256${iterations}:{}${key}:{key}'", "A".repeat(salt));
        assert_eq!(sqlstate(client.try_rows(&sql).await), state);
    }
}

#[test]
fn the_data_directory_is_private_and_the_commands_obey_pgsslmode() {
    let mut server = Server::with_manual_clock();
    let mode = |server: &Server| std::fs::metadata(server.data()).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&server), 0o700);
    std::fs::set_permissions(server.data(), std::fs::Permissions::from_mode(0o755)).unwrap();
    server.crash();
    assert_eq!(mode(&server), 0o700);

    std::fs::write(server.folder.path().join("t.csv"), "n\n1\n").unwrap();
    for command in [&["node", "list"][..], &["backup", "file"], &["load", "t.csv", "--table"]] {
        for (mode, complaint) in [
            ("require", "TLS"),
            ("verify-full", "authority"),
            ("verify-ca", "authority"),
            ("sure", "invalid value"),
            ("prefer", ""),
        ] {
            let mut run = stardb();
            run.args(command).env("PGPORT", server.port.to_string()).env("PGSSLMODE", mode).current_dir(&server.folder);
            let output = run.output().unwrap();
            assert_eq!(output.status.success(), complaint.is_empty(), "{command:?} {mode}");
            assert!(String::from_utf8_lossy(&output.stderr).contains(complaint), "{output:?}");
        }
    }
}
