//! Overload under the system's clock: heavy queries run apart or are sampled, and nothing is lost by either.

use std::time::{Duration, Instant};

use crate::approximate::latest;
use crate::cluster::Cluster;
use crate::server::{Client, PATIENCE, Server};

/// It holds for every row, at great cost.
const HEAVY: &str = "length(regexp_replace(repeat(n::text, 40), '(\\d)(\\d)', '\\2\\1', 'g')) > 0";

/// Writes rows from a number on until a query gives true, and returns the next number.
async fn write_until(client: &Client, mut next: i64, rows: i64, condition: &str) -> i64 {
    let start = Instant::now();
    while client.rows(condition).await != ["t"] {
        assert!(start.elapsed() < PATIENCE, "{condition}");
        client.rows(&format!("INSERT INTO s SELECT generate_series({next}, {})", next + rows - 1)).await;
        next += rows;
        tokio::time::sleep(Duration::from_millis(if rows == 0 { 50 } else { 0 })).await;
    }
    next
}

async fn sent(client: &Client, query: &str) -> Vec<String> {
    let rows = format!(
        "SELECT (json_array_elements(payload::json->'rows')->>'n')::int8 AS n FROM star.messages WHERE query = '{query}'"
    );
    client.rows(&format!("SELECT n FROM ({rows}) t ORDER BY n")).await
}

#[tokio::test]
async fn a_heavy_query_falls_behind_alone_and_survives_a_crash_there() {
    for nodes in [1, 3] {
        let mut server = Cluster::start(nodes, &[]);
        let client = server.connect().await;
        client
            .rows(&format!(
                "CREATE STREAM s (n int8); CREATE CONTINUOUS QUERY light AS SELECT n FROM s;
                CREATE CONTINUOUS QUERY heavy AS SELECT n FROM s WHERE {HEAVY}"
            ))
            .await;
        let next = write_until(&client, 1, 500, "SELECT runs_apart FROM star.queries WHERE name = 'heavy'").await;
        let ahead = "SELECT min(seq) + 3 < max(seq) AND bool_or(runs_apart AND lag > '0') FROM star.queries";
        write_until(&client, next, 500, ahead).await;
        assert_eq!(client.rows("SELECT name FROM star.queries ORDER BY seq DESC LIMIT 1").await, ["light"]);

        server.crash();
        let client = server.connect().await;
        let every = client.rows("SELECT n FROM s ORDER BY n").await;
        assert!(sent(&client, "light").await == every && sent(&client, "heavy").await == every);
        if nodes == 1 {
            // A query that reads it needs it to be at its own point.
            let next =
                write_until(&client, 1_000_000, 500, "SELECT runs_apart FROM star.queries WHERE name = 'heavy'").await;
            client
                .rows(&format!("INSERT INTO s SELECT generate_series({next}, {next} + 499); COMMIT; CHECKPOINT"))
                .await;
            client
                .rows("CREATE CONTINUOUS QUERY reader AS SELECT rank() OVER (ORDER BY n) FROM heavy SYNC 1 hour")
                .await;
            assert_eq!(client.rows("SELECT bool_or(runs_apart) FROM star.queries").await, ["f"]);
            assert!(sent(&client, "heavy").await == client.rows("SELECT n FROM s ORDER BY n").await);
        }
    }
}

#[tokio::test]
async fn sampling_starts_under_load_and_the_result_is_exact_again_after_it() {
    let server = Server::start(&["--in-memory"]);
    let client = server.connect().await;
    let query = format!("SELECT Count(), sum(n) FROM s WHERE {HEAVY} SYNC 100 ms");
    client
        .rows(&format!("CREATE STREAM s (n int8); CREATE CONTINUOUS QUERY q WITH (max_error = 0.5) AS {query}"))
        .await;
    let next = write_until(&client, 1, 100, "SELECT coalesce(sample_rate < 0.8, false) FROM star.queries").await;
    let exact = format!("SELECT approximation IS NULL AND (SELECT count FROM q) = {} FROM star.queries", next - 1);
    write_until(&client, next, 0, &exact).await;
    let message = latest(&client, "q").await;
    assert_eq!((message.get("error"), &message["rows"][0]["sum"]), (None, &(next * (next - 1) / 2).into()));
}
