//! Queries that outgrow memory, and the faults of their temporary files.

use std::path::Path;

use crate::server::{Client, Server, files_under, sqlstate};

const WIDE: &str = "(SELECT n, n || repeat('x', 500) AS wide FROM s)";

async fn start(options: &[&str]) -> (Server, Client) {
    let server = Server::start(&[&["--memory-limit", "64MB"], options].concat());
    let client = server.connect().await;
    client.rows("CREATE STREAM s (n int)").await;
    client.rows("INSERT INTO s SELECT generate_series(1, 100000)").await;
    (server, client)
}

fn assert_no_file(server: &Server) {
    assert_eq!(files_under(&server.data().join("spill")), [] as [&Path; 0]);
}

#[tokio::test]
async fn sorts_groups_and_joins_beyond_memory_spill_and_leave_no_file() {
    let (server, client) = start(&[]).await;
    for (sql, expected) in [
        ("SELECT n FROM # w ORDER BY wide OFFSET 99999", "9"),
        ("SELECT n FROM # w ORDER BY wide OFFSET 99999 LIMIT 5", "9"),
        ("SELECT count(*) FROM (SELECT DISTINCT wide FROM # w) d", "100000"),
        ("SELECT count(DISTINCT wide) FROM # w", "100000"),
        (
            "SELECT count(DISTINCT wide), sum(DISTINCT n % 7), count(DISTINCT wide) FILTER (WHERE n > 10), count(*), max(n) FROM # w",
            "100000|21|99990|100000|100000",
        ),
        (
            "SELECT n % 2, count(DISTINCT wide), count(DISTINCT 1), (array_agg(n ORDER BY -n) FILTER (WHERE n < 9))[1] FROM # w GROUP BY 1 ORDER BY 1 LIMIT 1",
            "0|50000|1|8",
        ),
        ("SELECT count(*) FROM # a FULL JOIN # b USING (wide)", "100000"),
        ("SELECT count(*) FROM # a WHERE NOT EXISTS (SELECT FROM # b WHERE b.wide = a.wide AND n > 10)", "10"),
        (
            "SELECT count(*) FROM # a JOIN (SELECT n % 2 AS k, wide FROM # b) b ON a.n = b.k AND a.wide <> b.wide",
            "49999",
        ),
        ("SELECT count(DISTINCT wide) FROM generate_series(0, 1) k JOIN # w ON n % 2 = k", "100000"),
        ("SELECT count(DISTINCT wide) FROM # w RIGHT JOIN generate_series(1, 2) k ON n % 2 = k", "50000"),
        ("SELECT count(*) FROM # a WHERE n = 1 OR EXISTS (SELECT FROM # b WHERE b.wide = a.wide AND n > 10)", "99991"),
        ("SELECT percentile_disc(0.25) WITHIN GROUP (ORDER BY n DESC) FROM s", "75001"),
        ("SELECT sum(n) FROM (SELECT max(n) AS n FROM # w GROUP BY wide) g", "5000050000"),
        ("SELECT count(*) FROM # a JOIN # b USING (wide)", "100000"),
        ("SELECT count(*), count(b.n) FROM # a LEFT JOIN # b ON a.wide = b.wide AND a.n + b.n > 100", "100000|99950"),
        ("SELECT count(*) FROM # a WHERE wide IN (SELECT wide FROM # b WHERE n > 10)", "99990"),
        ("SELECT count(*) FROM (SELECT wide FROM # a EXCEPT SELECT wide FROM # b WHERE n > 10) e", "10"),
        ("SELECT sum(n) FROM (SELECT DISTINCT ON (wide) n FROM # w ORDER BY wide, n) d", "5000050000"),
        ("SELECT max(place) FROM (SELECT row_number() OVER (ORDER BY wide) AS place FROM # w) r", "100000"),
        (
            "SELECT count(*) FROM # a JOIN # b USING (wide) JOIN # c ON c.wide = b.wide || '' JOIN s ON s.n = c.n",
            "100000",
        ),
        ("SELECT count(*) FROM (SELECT DISTINCT repeat(wide, 20) FROM # w WHERE n <= 3000) d", "3000"),
        ("SELECT count(*) FROM (SELECT DISTINCT n, m FROM s, generate_series(1, 8) m) d", "800000"),
    ] {
        assert_eq!(client.rows(&sql.replace('#', WIDE)).await, [expected], "{sql}");
    }
    assert_no_file(&server);
}

#[tokio::test]
async fn several_queries_spill_at_once() {
    let (server, _) = start(&[]).await;
    let sort = format!("SELECT n FROM {WIDE} w ORDER BY wide OFFSET 99999");
    let run = |_| async { server.connect().await.rows(&sort).await };
    assert_eq!(futures::future::join_all((0..4).map(run)).await, [["9"]; 4]);
}

#[tokio::test]
async fn a_limit_a_failed_write_and_a_crash_leave_no_file() {
    let sort = format!("SELECT n FROM {WIDE} w ORDER BY wide");
    let (limited, client) = start(&["--spill-limit", "1MB"]).await;
    assert_eq!(sqlstate(client.try_rows(&sort).await), "53400");
    assert_no_file(&limited);

    let (mut server, client) = start(&[]).await;
    server.limit_file_size("100000");
    assert_eq!(sqlstate(client.try_rows(&sort).await), "58030");
    assert_no_file(&server);
    server.limit_file_size("unlimited");
    client.rows(&format!("BEGIN; DECLARE sorted CURSOR FOR {sort}; FETCH 1 FROM sorted")).await;
    assert!(!files_under(&server.data().join("spill")).is_empty());
    server.crash();
    assert_no_file(&server);
    assert_eq!(server.connect().await.rows(&format!("{sort} OFFSET 99999")).await, ["9"]);
}
