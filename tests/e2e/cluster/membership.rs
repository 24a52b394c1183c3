//! Who may join and leave, and what a node keeps when its cluster changes.

use std::process::Output;

use super::{Cluster, eventually, settled};
use crate::server::{Server, sqlstate, stardb};

fn node_command(server: &Server, arguments: &[&str]) -> Output {
    stardb()
        .arg("node")
        .args(arguments)
        .env("PGPORT", server.port.to_string())
        .env("PGHOST", "127.0.0.1")
        .output()
        .unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn strangers_are_refused() {
    let mut cluster = Cluster::start(2, &["--in-memory", "--peer-secret", "ours"]);
    let client = cluster.client_of(2).await;
    let others = [
        (Cluster::start(1, &["--in-memory", "--peer-secret", "theirs"]), "28000", "secret"),
        (Cluster::start(1, &["--in-memory"]), "28000", "secret"),
        (Cluster::start(2, &["--in-memory", "--peer-secret", "ours"]), "55000", "in a cluster already"),
        (Cluster::start(1, &["--in-memory", "--password", "ours", "--clock", "manual"]), "55000", "--clock"),
    ];
    let with_data = cluster.add(None);
    cluster.client_of(with_data).await.rows("CREATE TABLE mine (n int)").await;
    let addresses = others.iter().map(|(other, code, reason)| (other.address(1), *code, *reason)).chain([
        (cluster.address(with_data), "55000", "data of its own"),
        (cluster.address(2), "55000", "itself"),
        (format!("{}:1", cluster.ip(1)), "57P03", "cannot reach"),
        ("no port".to_owned(), "22023", "host and a port"),
    ]);
    for (address, code, reason) in addresses {
        let error = client.try_rows(&format!("ALTER CLUSTER ADD NODE '{address}'")).await.unwrap_err();
        let error = error.as_db_error().unwrap();
        assert!(error.code().code() == code && error.message().contains(reason), "{address}: {error}");
    }
    assert_eq!(sqlstate(client.try_rows("ALTER CLUSTER DROP NODE 9").await), "42704");
    client.rows("CREATE USER plain PASSWORD 'word'").await;
    let plain = crate::server::Client::connect(cluster.node(1).port, "plain", "word").await.unwrap();
    assert_eq!(sqlstate(plain.try_rows("ALTER CLUSTER DROP NODE 2").await), "42501");
    assert_eq!(client.rows("SELECT count(*) FROM star.nodes").await, ["2"]);

    let exposed =
        stardb().args(["serve", "--in-memory", "--listen", "127.0.0.1:0", "--peer", "0.0.0.0:0"]).output().unwrap();
    assert!(!exposed.status.success() && String::from_utf8_lossy(&exposed.stderr).contains("a shared secret and TLS"));
}

#[tokio::test(flavor = "multi_thread")]
async fn five_nodes_vote_and_one_that_has_left_can_come_back() {
    let mut cluster = Cluster::start(5, &["--in-memory"]);
    let sixth = cluster.add(None);
    assert!(node_command(&cluster.nodes[2], &["join", &cluster.address(sixth)]).status.success());
    let client = cluster.client_of(3).await;
    client.rows("CREATE STREAM s (n int); INSERT INTO s SELECT generate_series(1, 6000)").await;
    let roles = "SELECT role, count(*) FROM star.nodes GROUP BY 1 ORDER BY 1";
    eventually(&client, roles, &["follower|4", "leader|1", "learner|1"]).await;
    assert_eq!(
        client.rows("SELECT min(rows) > 800, sum(rows), sum(stored_rows) FROM star.nodes").await,
        ["t|6000|12000"]
    );

    assert!(node_command(&cluster.nodes[2], &["leave", "2"]).status.success());
    assert_eq!(client.rows(roles).await, ["follower|4", "leader|1"]);
    let gone = cluster.client_of(2).await;
    assert_eq!(sqlstate(gone.try_rows("SELECT count(*) FROM s").await), "57P03");
    client.rows("INSERT INTO s VALUES (1); ALTER STREAM s SET (replicas = 3)").await;
    client.rows(&format!("ALTER CLUSTER ADD NODE '{}'", cluster.address(2))).await;
    settled(&gone, 6).await;
    assert_eq!(gone.rows("SELECT count(*), (SELECT sum(stored_rows) FROM star.nodes) FROM s").await, ["6001|18003"]);

    // A node that is lost for good can be dropped once its cells have other copies.
    cluster.node(4).kill();
    assert!(node_command(&cluster.nodes[2], &["leave", "4"]).status.success());
    let list = String::from_utf8(node_command(&cluster.nodes[4], &["list"]).stdout).unwrap();
    let ids: Vec<_> = list.lines().filter_map(|line| line.split_whitespace().next()).collect();
    assert_eq!(ids, ["id", "1", "3", "5", "6", "7"]);
    assert_eq!(client.rows("SELECT count(*) FROM s").await, ["6001"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_and_queries_go_on_when_a_lone_node_founds_a_cluster() {
    let mut cluster = Cluster::start(1, &["--in-memory", "--clock", "manual"]);
    let mut listener = cluster.connect().await;
    let writer = cluster.connect().await;
    let reader = cluster.connect().await;
    listener
        .rows(
            "CREATE STREAM s (n int, loc geometry); INSERT INTO s SELECT n, ST_Point(n, n) FROM generate_series(1, 80) n;
             CREATE CONTINUOUS QUERY sums AS SELECT Istream(sum(n)) FROM s [RANGE 10 seconds] SYNC 5 seconds; LISTEN sums",
        )
        .await;
    listener.rows("SELECT Istream(sum) FROM sums").await;
    // The change waits for the next instant, and the transaction and the cursor for the cluster.
    listener.rows("INSERT INTO s VALUES (1000, 'POINT(1 1)')").await;
    writer.rows("BEGIN; INSERT INTO s VALUES (10000, 'POINT(70 70)')").await;
    reader.rows("BEGIN; DECLARE old CURSOR FOR SELECT count(n + 1) FROM s").await;
    cluster.add(Some(1));
    cluster.add(Some(2));
    let mut newcomer = cluster.client_of(3).await;
    newcomer.rows("LISTEN sums").await;
    newcomer.rows("SELECT Dstream(sum) FROM sums").await;
    writer.rows("COMMIT").await;
    settled(&newcomer, 3).await;
    assert_eq!(reader.rows("FETCH ALL old").await, ["81"]);
    newcomer.rows("SELECT star.set_clock(to_timestamp(5))").await;
    for (client, bare) in [(&mut listener, 14240), (&mut newcomer, 3240)] {
        let mut heard = [client.notification().await, client.notification().await];
        heard.sort();
        assert!(heard[0].1.contains(r#""seq":1,"#) && heard[0].1.contains(r#"[{"sum":14240}]"#), "{heard:?}");
        assert!(heard[1].1.contains(&format!(r#"[{{"sum":{bare}}}]"#)), "{heard:?}");
    }
    writer.rows("NOTIFY sums, 'plain'").await;
    assert_eq!(newcomer.notification().await.1, "plain");
}
