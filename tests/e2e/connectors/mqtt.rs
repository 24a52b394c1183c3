use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rumqttc::{AsyncClient, Event, MqttOptions, Packet, QoS};

use super::fail_over;
use super::http::Site;
use crate::cluster::{Cluster, eventually, settled};
use crate::server::{PATIENCE, Server};

struct Mosquitto {
    process: Child,
    /// For anybody, and over TLS for the user `van`.
    ports: [u16; 2],
    folder: tempfile::TempDir,
}

impl Mosquitto {
    fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let ports =
            [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap()).map(|own| own.local_addr().unwrap().port());
        let certificates = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        let script = format!(
            "openssl {certificates} -subj /CN=ca -keyout ca.key -out ca.pem && mosquitto_passwd -c -b users van secret &&
            openssl {certificates} -subj /CN=broker -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
                -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        );
        assert!(Command::new("sh").args(["-c", &script]).current_dir(&folder).output().unwrap().status.success());
        let settings = format!(
            "user root\nper_listener_settings true\npersistence true\nmax_queued_messages 100000\nlistener {} 127.0.0.1\nallow_anonymous true\n\
            listener {} 127.0.0.1\npassword_file users\ncertfile cert.pem\nkeyfile key.pem\n",
            ports[0], ports[1]
        );
        std::fs::write(folder.path().join("settings"), settings).unwrap();
        Self { process: Self::spawn(&folder, ports[1]), ports, folder }
    }

    fn spawn(folder: &tempfile::TempDir, port: u16) -> Child {
        let mut command = Command::new("/usr/sbin/mosquitto");
        let mut process = command.args(["-c", "settings"]).current_dir(folder).stderr(Stdio::null()).spawn().unwrap();
        while TcpStream::connect(("127.0.0.1", port)).is_err() {
            assert!(process.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(10));
        }
        process
    }

    /// It saves its sessions as it ends.
    fn stop(&mut self) {
        assert!(Command::new("sh").args(["-c", &format!("kill {}", self.process.id())]).status().unwrap().success());
        self.process.wait().unwrap();
    }

    /// Returns once the broker has them all.
    async fn publish(&self, topic: &str, payloads: impl IntoIterator<Item = String>) {
        let (client, mut events) = AsyncClient::new(MqttOptions::new("tracker", "127.0.0.1", self.ports[0]), 10_000);
        let mut waiting = payloads
            .into_iter()
            .map(|payload| client.try_publish(topic, QoS::AtLeastOnce, false, payload).unwrap())
            .count();
        while waiting > 0 {
            waiting -= usize::from(matches!(events.poll().await.unwrap(), Event::Incoming(Packet::PubAck(_))));
        }
    }
}

impl Drop for Mosquitto {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn numbered(numbers: std::ops::Range<i32>) -> impl Iterator<Item = String> {
    numbers.map(|n| format!(r#"{{"n": {n}}}"#))
}

#[tokio::test]
#[ignore = "needs mosquitto"]
async fn no_message_is_lost_across_failures() {
    for nodes in [1, 3] {
        let (mut broker, mut cluster) = (Mosquitto::start(), Cluster::start(nodes, &[]));
        let client = cluster.client_of(1).await;
        let authority = std::fs::read_to_string(broker.folder.path().join("ca.pem")).unwrap();
        let [plain, secure] = broker.ports;
        let setup = format!(
            "CREATE STREAM s (n int); CREATE STREAM echo (n int); CREATE CONTINUOUS QUERY q AS SELECT Istream(n) FROM s WHERE n % 10 = 0;
            CREATE SOURCE vans INTO s FROM MQTT 'mqtts://127.0.0.1:{secure}' WITH (topic = 'fleet/+', user = 'van', password = 'secret', ca = '{authority}');
            CREATE SOURCE wrong INTO s FROM MQTT 'mqtts://van:other@127.0.0.1:{secure}' WITH (topic = '#', ca = '{authority}');
            CREATE SOURCE untrusted INTO s FROM MQTT 'mqtts://van:secret@127.0.0.1:{secure}' WITH (topic = '#');
            CREATE SINK out FROM q INTO MQTT 'mqtt://127.0.0.1:{plain}' WITH (topic = 'alerts');
            CREATE SOURCE back INTO echo FROM MQTT 'mqtt://127.0.0.1:{plain}' WITH (topic = 'alerts') AS
                SELECT (row ->> 'n')::int FROM message, jsonb_array_elements(value -> 'rows') AS row"
        );
        client.rows(&setup).await;
        let states = ["back|running", "untrusted|retrying", "vans|running", "wrong|retrying"];
        eventually(&client, "SELECT name, state FROM star.sources ORDER BY 1", &states).await;
        client.rows("DROP SOURCE wrong, untrusted").await;
        if nodes > 1 {
            settled(&client, nodes).await;
        }
        broker.publish("fleet/1", numbered(0..300).chain(["<gps/>".to_owned()]).chain(numbered(300..600))).await;
        let client = fail_over(&mut cluster).await;
        broker.publish("fleet/2", numbered(600..900)).await;
        broker.stop();
        eventually(&client, "SELECT DISTINCT state FROM star.sources", &["retrying"]).await;
        broker.process = Mosquitto::spawn(&broker.folder, secure);
        broker.publish("fleet/1", numbered(900..1000)).await;
        let counts = "SELECT (SELECT count(DISTINCT n) FROM s), (SELECT count(DISTINCT n) FROM echo), (SELECT min(payload) FROM star.rejects)";
        eventually(&client, counts, &["1000|100|<gps/>"]).await;
    }
}

#[tokio::test]
#[ignore = "needs mosquitto"]
async fn the_guide_leads_from_a_tracker_to_a_webhook() {
    let (broker, site, server) = (Mosquitto::start(), Site::start(), Server::start(&["--in-memory"]));
    let client = server.connect().await;
    let guide = include_str!("../../../docs/connectors.md").split("```").nth(1).unwrap().trim_start_matches("sql");
    let guide = guide
        .replace("127.0.0.1:1883", &format!("127.0.0.1:{}", broker.ports[0]))
        .replace("http://127.0.0.1:8080/alerts", &site.url);
    assert_eq!(guide.matches(";\n").count(), 5);
    client.rows(&guide).await;
    eventually(&client, "SELECT state FROM star.sources", &["running"]).await;
    let ping = |lon: f64| format!(r#"{{"van": "v7", "lon": {lon}, "lat": 52.52}}"#);
    for (lon, event) in [(13.405, "enter"), (13.5, "exit")] {
        broker.publish("fleet/v7/gps", [ping(lon)]).await;
        let is_called = async {
            while !site
                .state
                .lock()
                .unwrap()
                .taken
                .iter()
                .any(|(_, body)| body.contains(event) && body.contains("depot"))
            {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(PATIENCE, is_called).await.expect(event);
    }
}
