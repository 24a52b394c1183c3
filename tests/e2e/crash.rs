//! Repeated kill -9 under load loses, tears and doubles no acknowledged transaction.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use rand::prelude::*;

use crate::server::{Client, Server};

const ROUNDS: u64 = 10;
/// Small commits live in the log, and large ones in files of their own.
const SIZES: [u64; 4] = [1, 7, 300, 5000];

/// Commits until the server dies, and returns the ids that were acknowledged. Each transaction
/// writes to a stream and a table.
async fn write(client: Client, first_id: u64, size: u64) -> Vec<u64> {
    let mut acknowledged = Vec::new();
    for id in first_id.. {
        let rows: String = (0..size)
            .map(|row| format!("{id}\t{row}\t2024-01-01 00:{:02}\tPOINT({} 40)\tword{}\n", row % 60, row % 90, row % 9))
            .collect();
        let transaction = async {
            client.batch_execute(&format!("BEGIN; INSERT INTO ledger VALUES ({id}, {size})")).await?;
            client.copy("COPY events FROM STDIN", rows).await?;
            client.batch_execute(if id % 16 == 15 { "COMMIT; CHECKPOINT" } else { "COMMIT" }).await
        };
        match transaction.await {
            Ok(()) => acknowledged.push(id),
            Err(error) => {
                assert!(error.as_db_error().is_none(), "{error:?}");
                break;
            }
        }
    }
    acknowledged
}

#[tokio::test(flavor = "multi_thread")]
async fn acknowledged_transactions_survive_kill_9() {
    let mut server = Server::start(&[]);
    let mut random = StdRng::seed_from_u64(40);
    let schema = "CREATE STREAM events (id int8, n int, time timestamptz, loc geometry, text text);
                  CREATE TABLE ledger (id int8 PRIMARY KEY, size int8);
                  CREATE CONTINUOUS QUERY total AS SELECT Count() FROM events SYNC 50 ms";
    server.connect().await.rows(schema).await;
    let mut acknowledged = HashSet::new();
    let mut last_seq = 0;
    for round in 0..ROUNDS {
        let mut writers = Vec::new();
        for (writer, size) in (0..).zip(SIZES) {
            writers.push(tokio::spawn(write(server.connect().await, (round * 10 + writer) * 1_000_000, size)));
        }
        tokio::time::sleep(Duration::from_millis(random.random_range(100..900))).await;
        let seq: u64 = server.connect().await.rows("SELECT seq FROM star.queries").await[0].parse().unwrap();
        assert!(seq > last_seq, "seq never falls");
        last_seq = seq;
        server.crash();
        for writer in writers {
            acknowledged.extend(writer.await.unwrap());
        }

        let client = server.connect().await;
        let pairs = async |sql: &str| -> HashMap<i64, (i64, i64)> {
            client.query(sql, &[]).await.unwrap().iter().map(|row| (row.get(0), (row.get(1), row.get(2)))).collect()
        };
        let ledger = pairs("SELECT id, size, size * (size - 1) / 2 FROM ledger").await;
        let events =
            pairs("SELECT id, Count(), sum(n) FROM events WHERE loc INSIDE bbox(0, 39, 90, 41) GROUP BY id").await;
        assert_eq!(events, ledger, "a transaction is there whole and once, or not at all");
        assert!(acknowledged.iter().all(|id| ledger.contains_key(&(*id as i64))), "round {round} lost a transaction");
        assert!(ledger.len() <= acknowledged.len() + SIZES.len() * (round as usize + 1));
        assert_eq!(
            client.rows("SELECT * FROM total").await,
            [ledger.values().map(|(size, _)| size).sum::<i64>().to_string()]
        );
    }
    for writer in 0..SIZES.len() as u64 {
        assert!(acknowledged.iter().any(|id| id / 1_000_000 % 10 == writer), "writer {writer} committed nothing");
    }
}
