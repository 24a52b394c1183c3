use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use ring::hmac;

use super::{alerts, fail_over};
use crate::cluster::{Cluster, eventually, settled};
use crate::server::{Client, Server, sqlstate, stardb};

#[derive(Default)]
pub struct State {
    /// That of the answers. With 0 a request gets none.
    status: u16,
    page: Vec<u8>,
    /// The head and the body of each request that has been answered with success.
    pub taken: Vec<(String, String)>,
}

pub struct Site {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

impl Site {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/hidden", listener.local_addr().unwrap());
        let state = Arc::new(Mutex::new(State { status: 200, ..State::default() }));
        let shared = state.clone();
        std::thread::spawn(move || {
            let mut unanswered = Vec::new();
            for mut socket in listener.incoming().flatten().map(BufReader::new) {
                let head =
                    Vec::from_iter((&mut socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()))
                        .join("\n");
                let length =
                    head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
                let mut body = vec![0; length];
                let (is_whole, mut state) = (socket.read_exact(&mut body).is_ok(), shared.lock().unwrap());
                if state.status == 0 {
                    unanswered.push(socket);
                    continue;
                } else if state.status == 200 && is_whole && !head.is_empty() {
                    state.taken.push((head, String::from_utf8(body).unwrap()));
                }
                let answer = format!(
                    "HTTP/1.1 {} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
                    state.status,
                    state.page.len()
                );
                _ = socket.get_mut().write_all(&[answer.as_bytes(), &state.page].concat());
            }
        });
        Self { url, state }
    }

    fn answer_with(&self, status: u16) {
        self.state.lock().unwrap().status = status;
    }

    pub fn alerts(&self) -> Vec<i64> {
        alerts(self.state.lock().unwrap().taken.iter().map(|(_, body)| body.clone()))
    }
}

async fn insert(client: &Client, numbers: std::ops::Range<i64>) {
    for n in numbers {
        client.rows(&format!("INSERT INTO s VALUES ({n})")).await;
    }
}

#[tokio::test]
async fn a_webhook_gets_every_alert_in_order_and_signed() {
    for nodes in [1, 3] {
        let (site, mut cluster) = (Site::start(), Cluster::start(nodes, &[]));
        let client = cluster.client_of(1).await;
        client.rows("CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q AS SELECT Istream(n) FROM s").await;
        insert(&client, -1..0).await;
        eventually(&client, "SELECT count(*) FROM star.messages WHERE payload LIKE '%-1}%'", &["1"]).await;
        client
            .rows(&format!(
                "CREATE SINK hook FROM q INTO WEBHOOK '{}' WITH (secret = 'key', header = 'X-Team: 7')",
                site.url
            ))
            .await;
        if nodes > 1 {
            settled(&client, nodes).await;
        }
        insert(&client, 0..5).await;
        eventually(&client, "SELECT state, lag FROM star.sinks", &["running|0"]).await;
        site.answer_with(503);
        insert(&client, 5..10).await;
        eventually(
            &client,
            "SELECT state, lag > 0, error FROM star.sinks",
            &["retrying|t|the server answers 503 Service Unavailable"],
        )
        .await;
        // Writers go on while a call hangs.
        site.answer_with(0);
        client.rows("INSERT INTO s SELECT generate_series(10, 2999)").await;
        let client = fail_over(&mut cluster).await;
        site.answer_with(200);
        eventually(&client, "SELECT state, lag, lost, error FROM star.sinks", &["running|0|0|NULL"]).await;
        let mut sent = site.alerts();
        sent[10..].sort_unstable();
        assert_eq!(sent, Vec::from_iter(0..3000));
        let key = hmac::Key::new(hmac::HMAC_SHA256, b"key");
        for (head, body) in &site.state.lock().unwrap().taken {
            let signature = format!("x-stardb-signature: sha256={}", hex::encode(hmac::sign(&key, body.as_bytes())));
            assert!(
                head.starts_with("POST /hidden") && head.contains(&signature) && head.contains("x-team: 7"),
                "{head}"
            );
        }
    }
}

#[tokio::test]
async fn a_sink_says_what_it_has_lost_and_a_restored_one_is_paused() {
    let (site, mut server) = (Site::start(), Server::start(&[]));
    let client = server.connect().await;
    let setup = format!(
        "CREATE STREAM s (n int); CREATE CONTINUOUS QUERY q WITH (history_size = '1kB') AS SELECT Istream(n) FROM s;
        CREATE SINK hook FROM q INTO WEBHOOK '{}'; ALTER SINK hook PAUSE",
        site.url
    );
    client.rows(&setup).await;
    for n in 0..40 {
        insert(&client, n..n + 1).await;
        eventually(&client, &format!("SELECT count(*) FROM star.messages WHERE payload LIKE '%:{n}}}]%'"), &["1"])
            .await;
    }
    client.rows("ALTER SINK hook RESUME").await;
    eventually(&client, "SELECT lag, lost > 0 FROM star.sinks", &["0|t"]).await;
    assert_eq!(client.number("SELECT lost FROM star.sinks").await as usize + site.alerts().len(), 40);

    client.rows("CHECKPOINT").await;
    let port = server.port.to_string();
    assert!(
        stardb()
            .args(["backup", "copy", "--port", &port])
            .current_dir(&server.folder)
            .output()
            .unwrap()
            .status
            .success()
    );
    server.crash();
    eventually(&server.connect().await, "SELECT state, lag, lost > 0 FROM star.sinks", &["running|0|t"]).await;
    server.kill();
    std::fs::remove_dir_all(server.data()).unwrap();
    assert!(stardb().args(["restore", "copy"]).current_dir(&server.folder).output().unwrap().status.success());
    server.restart();
    assert_eq!(server.connect().await.rows("SELECT state FROM star.sinks").await, ["paused"]);
}

#[tokio::test]
async fn no_view_or_log_shows_a_secret_and_only_an_administrator_sees_rejects() {
    let (site, server) = (Site::start(), Server::start(&["--in-memory", "--slow-query=1us"]));
    let (admin, other) = (server.connect().await, server.connect().await);
    admin
        .rows("CREATE STREAM s (n int); CREATE USER acme PASSWORD 'x' RESTRICTED; CREATE USER writer PASSWORD 'x'")
        .await;
    site.state.lock().unwrap().page = b"hello".to_vec();
    admin
        .rows(&format!(
            "CREATE SOURCE page INTO s FROM HTTP '{}' WITH (header = 'Key: hidden')",
            site.url.replace("//", "//me:hidden@")
        ))
        .await;
    eventually(&other, "SELECT payload FROM star.rejects", &["hello"]).await;
    let shown = other.rows("TABLE pg_stat_activity; TABLE star.sources; TABLE star.rejects").await.join("\n");
    assert!(shown.contains("CREATE SOURCE") && !(shown + &server.logged("CREATE SOURCE")).contains("hidden"));
    assert!(site.state.lock().unwrap().taken[0].0.contains("authorization: Basic bWU6aGlkZGVu"));
    let tenant = Client::connect(server.port, "acme", "x").await.unwrap();
    assert!(tenant.rows("TABLE star.rejects; TABLE star.sources").await.is_empty());
    let writer = Client::connect(server.port, "writer", "x").await.unwrap();
    assert_eq!(sqlstate(writer.try_rows("ALTER SOURCE page PAUSE").await), "42501");
}

/// A field of a protobuf message that holds bytes.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let bytes = parts.concat();
    [&[number << 3 | 2, bytes.len() as u8][..], &bytes].concat()
}

#[tokio::test]
async fn a_polled_gtfs_feed_gives_each_report_once() {
    let (site, server) = (Site::start(), Server::start(&["--in-memory"]));
    let client = server.connect().await;
    let entity = |bus: &str, second: u8| {
        let position = field(2, &[&[13], &40.1_f32.to_le_bytes(), &[21], &(-73.9_f32).to_le_bytes()]);
        // The varint is 1,709,556,480 and so many seconds.
        let time = [40, 0x80 | second, 0x86, 0x97, 0xaf, 0x06];
        let report = field(
            4,
            &[&field(1, &[&field(5, &[b"M15"])]), &position, &time, &field(8, &[&field(1, &[bus.as_bytes()])])],
        );
        field(2, &[&field(1, &[b"e"]), &report])
    };
    let serve = |entities: [Vec<u8>; 2]| {
        site.state.lock().unwrap().page = [field(1, &[&field(1, &[b"2.0"])]), entities.concat()].concat()
    };
    serve([entity("007", 0), entity("b", 0)]);
    let setup = format!(
        "CREATE STREAM s (time timestamptz, vehicle_id text, route_id text, loc geometry(Point, 4326));
        CREATE SOURCE buses INTO s FROM HTTP '{}' WITH (format = 'gtfs_realtime', every = '100 ms')",
        site.url
    );
    client.rows(&setup).await;
    eventually(&client, "SELECT count(*) FROM s", &["2"]).await;
    site.answer_with(500);
    eventually(&client, "SELECT state FROM star.sources", &["retrying"]).await;
    serve([entity("007", 0), entity("b", 30)]);
    site.answer_with(200);
    let expected =
        ["12:48:00|007|M15|POINT(-73.9 40.1)", "12:48:00|b|M15|POINT(-73.9 40.1)", "12:48:30|b|M15|POINT(-73.9 40.1)"];
    eventually(&client, "SELECT time::time, vehicle_id, route_id, ST_AsText(loc) FROM s ORDER BY 1, 2", &expected)
        .await;
}
