"""Vector tiles of the city, and each function for routes and maps on small and large shapes, beside PostGIS."""

import argparse
import http.client
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psycopg
from psycopg.rows import TupleRow

from .. import servers
from . import city, systems

Connection = psycopg.Connection[TupleRow]

ZOOMS = (0, 6, 10, 12, 14, 16, 18)
MAX_POINTS = 4096
# The rows and the vertices of each.
SIZES = {"small": (2000, 12), "large": (8, 5000)}
# Of the polygons a and b, the lines l and k, and the point p. A function that gives a shape is wrapped in ST_NPoints.
SHAPES = """
LineInterpolatePoint(l,.4) LineInterpolatePoints(l,.1) LineSubstring(l,.2,.7) AddMeasure(l,0,9) LocateAlong(m,4)
LocateBetween(m,2,7) ClosestPoint(l,p) ShortestLine(l,ST_Translate(k,0,1)) LongestLine(l,k) Intersection(a,b)
Intersection(a,l) Union(a,b) Difference(a,b) SymDifference(a,b) UnaryUnion(ST_Collect(a,b)) Split(a,l)
LineMerge(ST_Collect(l,k)) Simplify(a,.001) SimplifyPreserveTopology(a,.001) SimplifyVW(a,1e-6)
RemoveRepeatedPoints(l,1e-4) ChaikinSmoothing(l) Segmentize(l,.005) ConvexHull(a) ConcaveHull(ST_Points(l),.3)
MinimumBoundingCircle(a) PointOnSurface(a) BoundingDiagonal(a) Buffer(l,.001,'endcap=flat') GeometryN(a,1) PointN(l,3)
StartPoint(l) EndPoint(l) ExteriorRing(a) Boundary(a) Points(a) Multi(a) CollectionExtract(a,3)
CollectionHomogenize(a) Reverse(l) Normalize(a) ForcePolygonCW(a) AddPoint(l,p) SetPoint(l,1,p) RemovePoint(l,1)
Translate(a,1,1) Rotate(a,1) FlipCoordinates(a) Transform(a,25833) Transform(a,3857)
Project(p::geography,9,1)::geometry Segmentize(l::geography,300)::geometry Centroid(a::geography)::geometry
Intersection(a::geography,b::geography)::geometry AsMVTGeom(a,ST_Envelope(b)) OrientedEnvelope(a)
GeometricMedian(ST_Points(l)) FilterByM(m,2,7) SwapOrdinates(m,'xm') GeomFromTWKB(ST_AsTWKB(a,6))
"""
VALUES = """
LineLocatePoint(l,p) InterpolatePoint(m,p) DistanceCPA(m,m) Azimuth(p,ST_EndPoint(l)) Angle(l,k) MaxDistance(l,k)
HausdorffDistance(l,k) FrechetDistance(l,k) 3DLength(l) Relate(a,b) Equals(a,ST_Reverse(a)) Touches(a,b) Crosses(l,a)
Overlaps(a,b) ContainsProperly(a,p) OrderingEquals(a,b) IsSimple(l) IsClosed(l) IsPolygonCW(a) NumGeometries(a)
NRings(a) AsEncodedPolyline(l) Azimuth(p::geography,ST_EndPoint(l)::geography) Covers(a::geography,l::geography)
AsGeoJSON(t.*,'a') AsTWKB(a,6) 3DDistance(ST_Force3D(l),ST_Force3D(k,1)) 3DMaxDistance(ST_Force3D(l),ST_Force3D(k))
"""
QUERIES = {
    **{call: f"SELECT sum(ST_NPoints(ST_{call})) FROM @ t" for call in SHAPES.split()},
    **{call: f"SELECT count(ST_{call}) FROM @ t" for call in VALUES.split()},
    **{
        call: f"SELECT count(*) FROM @, ST_{call}"
        for call in ("Dump(a)", "DumpPoints(a)", "DumpSegments(a)", "Subdivide(a,64)", "HexagonGrid(.03,a)")
    },
    "Union(a)": "SELECT ST_NPoints(ST_Union(a)) FROM @",
    "ClusterWithin(l,.01)": "SELECT array_length(ST_ClusterWithin(l, 0.01), 1) FROM @",
    "AsMVT(t)": "SELECT length(ST_AsMVT(t)) FROM (SELECT n, ST_Scale(l, 1000, 1000) FROM @) t",
    **{
        call: f"SELECT max(c) FROM (SELECT ST_{call} OVER () c FROM @, ST_DumpPoints(l)) t"
        for call in ("ClusterDBSCAN(geom,.002,4)", "ClusterKMeans(geom,8)")
    },
}


def median_ms(work: Callable[[], object]) -> float:
    """Of five runs after a first, or the second run alone if that takes over half a second."""
    times: list[float] = []
    while len(times) < 6 and (len(times) < 2 or times[-1] < 500):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times[1:])


def ask(connection: Connection, sql: str) -> list[TupleRow]:
    return connection.execute(sql.encode(), binary=True, prepare=False).fetchall()


def create_shapes(connection: Connection, name: str, rows: int, vertices: int) -> None:
    """Wavy rings and lines that overlap those of their row, and of the next."""
    x, y, share = "13 + n % 50 * 0.15", "50 + n / 50 * 0.15", f"i::float8 / {vertices}"

    def line(east: str, north: str) -> str:
        return f"ST_MakeLine(ST_Point({x} + {east}, {y} + {north}, 4326) ORDER BY i)"

    def ring(shift: float) -> str:
        angle = f"2 * pi() * (i % {vertices}) / {vertices}"
        radius = f"(0.09 + 0.01 * sin(37 * {angle} + {shift}))"
        return f"ST_MakePolygon({line(f'{shift} + {radius} * cos({angle})', f'{radius} * sin({angle})')})"

    route, other = (line(f"0.3 * {share} - 0.15", f"0.02 * sin({waves} * {share})") for waves in (40, 23))
    connection.execute(
        f"CREATE TABLE {name} AS SELECT n, {ring(0)} a, {ring(0.05)} b, {route} l, {other} k, "
        f"ST_AddMeasure({route}, 0, 9) m, ST_Point({x}, {y} + 0.03, 4326) p "
        f"FROM generate_series(1, {rows}) n, generate_series(0, {vertices}) i GROUP BY n".encode()
    )


def functions(ours: Connection, theirs: Connection) -> Iterator[str]:
    for size, (rows, vertices) in SIZES.items():
        for connection in (ours, theirs):
            create_shapes(connection, size, rows, vertices)
        shares = {}
        for call, query in QUERIES.items():
            own, other = (median_ms(partial(ask, each, query.replace("@", size))) for each in (ours, theirs))
            shares[call] = own / other
            yield f"{size} {call}: {own:.2f} ms, PostGIS {other:.2f} ms, {own / other:.2f} of its time"
        slow = ", ".join(f"{call} {share:.1f}" for call, share in shares.items() if share > 2) or "none"
        yield f"{size}: geometric mean {statistics.geometric_mean(shares.values()):.2f}. Over twice as slow: {slow}."


def tiles(port: int, theirs: Connection) -> Iterator[str]:
    """PostGIS is told beforehand whether a tile gets cells or points."""
    web = http.client.HTTPConnection("127.0.0.1", port)

    def fetch(path: str) -> bytes:
        web.request("GET", path)
        response = web.getresponse()
        if response.status != 200:
            raise SystemExit(f"{path}: {response.read().decode()}")
        return response.read()

    for zoom in ZOOMS:
        x = int((0.5 - 73.98 / 360) * 2**zoom)
        y = int((0.5 - math.asinh(math.tan(math.radians(40.75))) / math.tau) * 2**zoom)
        envelope, width = f"ST_TileEnvelope({zoom}, {x}, {y})", 360 / 2 ** min(zoom + 6, 22)
        rows = f"FROM pings WHERE loc && ST_Transform({envelope}, 4326)"
        [(count,)] = ask(theirs, f"SELECT count(*) {rows}")
        columns = "time, lon, lat, vehicle, topic, fare, text"
        if count > MAX_POINTS:
            cell = f"ST_SnapToGrid(loc, {width / 2}, {width / 4}, {width}, {width / 2})"
            columns, rows = "count", f"FROM (SELECT {cell} AS loc, count(*) {rows} GROUP BY 1) cells"
        features = f"SELECT {columns}, ST_AsMVTGeom(ST_Transform(loc, 3857), {envelope}) {rows}"
        own = median_ms(partial(fetch, f"/tiles/pings/{zoom}/{x}/{y}.mvt"))
        other = median_ms(partial(ask, theirs, f"SELECT ST_AsMVT(t, 'pings') FROM ({features}) t"))
        yield f"Tile at zoom {zoom} with {count:,} rows: {own:.2f} ms, PostGIS {other:,.1f} ms, {other / own:,.1f}x."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stardb", type=Path)
    parser.add_argument("--rows", type=int, default=city.ROWS, help="0 skips the tiles")
    arguments = parser.parse_args()
    port = servers.free_port()
    with (
        servers.stardb(arguments.stardb, f"--http=127.0.0.1:{port}") as server,
        systems.started("PostGIS", arguments.stardb) as postgis,
        tempfile.TemporaryDirectory() as folder,
    ):
        stardb = systems.StarDB(server)
        assert isinstance(postgis, systems.PostGIS)
        for line in functions(stardb.connection, postgis.connection):
            print(line, flush=True)
        if arguments.rows:
            batches = city.write_batches(Path(folder), arguments.rows)
            for system in (stardb, postgis):
                system.load(batches)
            for line in tiles(port, postgis.connection):
                print(line, flush=True)


if __name__ == "__main__":
    main()
