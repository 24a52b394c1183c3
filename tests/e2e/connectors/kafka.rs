use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::mocking::MockCluster;
use rdkafka::producer::{BaseProducer, BaseRecord, DefaultProducerContext, Producer};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::{alerts, fail_over};
use crate::cluster::{Cluster, eventually, settled};
use crate::server::{PATIENCE, Server};

struct Kafka {
    brokers: MockCluster<'static, DefaultProducerContext>,
    producer: BaseProducer,
}

impl Kafka {
    fn start(partitions: i32) -> Self {
        let brokers = MockCluster::new(1).unwrap();
        brokers.create_topic("in", partitions, 1).unwrap();
        brokers.create_topic("out", 3, 1).unwrap();
        let producer = ClientConfig::new().set("bootstrap.servers", brokers.bootstrap_servers()).create().unwrap();
        Self { brokers, producer }
    }

    fn send(&self, partition: i32, payloads: impl IntoIterator<Item = String>) {
        for payload in payloads {
            self.producer.send(BaseRecord::to("in").partition(partition).key("7").payload(&payload)).unwrap();
        }
        self.producer.flush(PATIENCE).unwrap();
    }

    fn consumer(&self, group: &str) -> BaseConsumer {
        ClientConfig::new()
            .set("bootstrap.servers", self.brokers.bootstrap_servers())
            .set("group.id", group)
            .create()
            .unwrap()
    }
}

fn numbered(numbers: std::ops::Range<i32>) -> impl Iterator<Item = String> {
    numbers.map(|n| format!(r#"{{"n": {n}, "lon": 1.5, "lat": 2}}"#))
}

fn partitions(topic: &str, count: i32) -> TopicPartitionList {
    let mut list = TopicPartitionList::new();
    (0..count).for_each(|partition| list.add_partition_offset(topic, partition, Offset::Beginning).unwrap());
    list
}

#[tokio::test]
async fn each_message_is_stored_once_and_each_alert_is_sent_across_failures() {
    for nodes in [1, 3] {
        let (kafka, mut cluster) = (Kafka::start(2), Cluster::start(nodes, &[]));
        let (client, address) = (cluster.client_of(1).await, kafka.brokers.bootstrap_servers());
        let setup = format!(
            "CREATE STREAM s (n int, loc geometry(Point, 4326)); CREATE CONTINUOUS QUERY q AS SELECT Istream(n) FROM s WHERE n % 100 = 0;
            CREATE SINK out FROM q INTO KAFKA '{address}' WITH (topic = 'out'); CREATE SOURCE bus INTO s FROM KAFKA '{address}' WITH (topic = 'in')"
        );
        client.rows(&setup).await;
        if nodes > 1 {
            settled(&client, nodes).await;
        }
        kafka.send(
            0,
            numbered(0..1000).chain(["{\"n\": ".to_owned(), r#"{"n": "x"}"#.to_owned()]).chain(numbered(1000..2000)),
        );
        eventually(&client, "SELECT count(*) > 0 FROM s", &["t"]).await;
        kafka.send(1, numbered(2000..5000));
        let client = fail_over(&mut cluster).await;
        kafka.send(0, numbered(5000..6000));
        eventually(&client, "SELECT count(*), count(DISTINCT n), count(loc) FROM s", &["6000|6000|6000"]).await;
        if nodes == 1 {
            kafka.brokers.broker_down(1).unwrap();
            eventually(&client, "SELECT state, error LIKE '%not reached%' FROM star.sources", &["retrying|t"]).await;
            kafka.brokers.broker_up(1).unwrap();
        }
        kafka.send(1, numbered(6000..6001));
        eventually(&client, "SELECT state, position, lag, error FROM star.sources", &["running|6003|0|NULL"]).await;
        assert_eq!(
            client.rows("SELECT count(*) FROM s; SELECT payload FROM star.rejects ORDER BY 1").await,
            ["6001", r#"{"n": "#, r#"{"n": "x"}"#]
        );

        eventually(&client, "SELECT state, lag, lost FROM star.sinks", &["running|0|0"]).await;
        let reader = kafka.consumer("reader");
        reader.assign(&partitions("out", 3)).unwrap();
        let count: i64 = (0..3).map(|partition| reader.fetch_watermarks("out", partition, PATIENCE).unwrap().1).sum();
        let payloads = reader
            .iter()
            .take(count as usize)
            .map(|message| String::from_utf8(message.unwrap().payload().unwrap().to_vec()).unwrap());
        let mut sent = alerts(payloads);
        sent.sort_unstable();
        assert_eq!(sent, Vec::from_iter((0..=6000).step_by(100)));
        let group = kafka.consumer("stardb-bus");
        let is_told = async {
            let told = || {
                Vec::from_iter(
                    group
                        .committed_offsets(partitions("in", 2), PATIENCE)
                        .unwrap()
                        .elements()
                        .iter()
                        .map(|own| own.offset()),
                )
            };
            while told() != [Offset::Offset(3002), Offset::Offset(3001)] {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        };
        tokio::time::timeout(PATIENCE, is_told).await.unwrap();
    }
}

/// An address that leads to whichever brokers it is given.
fn relay(target: Arc<Mutex<String>>) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&*target.lock().unwrap()) else { continue };
            for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                std::thread::spawn(move || {
                    std::io::copy(&mut from, &mut to).and(to.shutdown(std::net::Shutdown::Both))
                });
            }
        }
    });
    address
}

#[tokio::test]
async fn a_source_goes_on_past_lost_offsets_and_into_new_partitions() {
    let (kafka, server) = (Kafka::start(1), Server::start(&["--in-memory"]));
    let (client, target) = (server.connect().await, Arc::new(Mutex::new(kafka.brokers.bootstrap_servers())));
    kafka.send(0, numbered(0..5));
    let setup = format!(
        "CREATE TABLE t (van int, n int CHECK (n >= 0), topic text);
        CREATE SOURCE bus INTO t (n, van, topic) FROM KAFKA '{}' WITH (topic = 'in', start = 'latest') AS
            SELECT (value ->> 'n')::int, key::int, topic FROM message WHERE received <= now()",
        relay(target.clone())
    );
    client.rows(&setup).await;
    eventually(&client, "SELECT state FROM star.sources", &["running"]).await;
    kafka.send(0, numbered(-1..2));
    eventually(&client, "SELECT * FROM t ORDER BY n", &["7|0|in", "7|1|in"]).await;
    assert_eq!(client.rows("SELECT error LIKE '%t_n_check%' FROM star.rejects").await, ["t"]);

    // The mock keeps only the last 5 MB of a partition.
    client.rows("ALTER SOURCE bus PAUSE; TRUNCATE t").await;
    (0..20).for_each(|n| kafka.send(0, [format!(r#"{{"n": {n}, "pad": "{}"}}"#, "x".repeat(400_000))]));
    assert_eq!(
        client.rows("SELECT state, (SELECT count(*) FROM t) FROM star.sources; ALTER SOURCE bus RESUME").await,
        ["paused|0"]
    );
    eventually(&client, "SELECT lost > 0, lost + (SELECT count(*) FROM t) FROM star.sources", &["t|20"]).await;

    // The mock cannot add partitions, so the topic is made anew on other brokers.
    client.rows("ALTER SOURCE bus PAUSE; TRUNCATE t").await;
    let larger = Kafka::start(3);
    (0..3).for_each(|partition| larger.send(partition, numbered(partition..partition + 1)));
    *target.lock().unwrap() = larger.brokers.bootstrap_servers();
    client.rows("ALTER SOURCE bus RESUME").await;
    eventually(&client, "SELECT n FROM t ORDER BY n", &["0", "1", "2"]).await;
    assert_eq!(
        client.rows("SELECT count(*) FROM star.rejects WHERE error LIKE 'partition 0 has the offsets%'").await,
        ["2"]
    );
}

#[tokio::test]
async fn a_message_is_read_the_same_whatever_is_in_its_batch() {
    let (kafka, server) = (Kafka::start(1), Server::start(&["--in-memory"]));
    let (client, address) = (server.connect().await, kafka.brokers.bootstrap_servers());
    let messages = [
        r#"{"n": 1, "lon": 1, "lat": 2, "note": null}"#,
        r#"[{"n": 2, "loc": "POINT(3 4)"}, {"n": 3, "time": "2024-01-01T00:00:00Z"}]"#,
        r#"[{"n": 4}, {"n": 4.5}]"#,
        "5,\"open",
        "6,\"a,b\"\r\n7,c",
        "",
    ];
    kafka.send(0, messages.map(str::to_owned));
    let setup = format!(
        "CREATE STREAM s (time timestamptz, n int, note text DEFAULT 'none', loc geometry(Point, 4326));
        CREATE SOURCE objects INTO s FROM KAFKA '{address}' WITH (topic = 'in');
        CREATE SOURCE cells INTO s (n, note) FROM KAFKA '{address}' WITH (topic = 'in', format = 'csv')"
    );
    client.rows(&setup).await;
    eventually(&client, "SELECT position FROM star.sources", &["6", "6"]).await;
    assert_eq!(
        client.rows("SELECT n, note, ST_AsText(loc), time < '2025-01-01' FROM s ORDER BY n").await,
        ["1|NULL|POINT(1 2)|f", "2|none|POINT(3 4)|f", "3|none|NULL|t", "6|a,b|NULL|f", "7|c|NULL|f"]
    );
    assert_eq!(
        client.rows("SELECT source, count(*) FROM star.rejects GROUP BY 1 ORDER BY 1").await,
        ["cells|5", "objects|4"]
    );
}
