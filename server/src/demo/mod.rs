//! `stardb demo`: a server in memory, a simulated city streaming into it, and lines to try.

mod city;

use std::time::Duration;

use stardb_query::Parameters;
use stardb_session::{Login, Reply, Session};
use stardb_storage::Micros;
use stardb_syntax as syntax;

use self::city::City;
use crate::options::Demo;
use crate::server::Server;

const TICK: Duration = Duration::from_millis(250);
const HISTORY: Micros = 12 * 60 * 1_000_000;

const TABLES: &str = "
    CREATE TABLE districts (name text PRIMARY KEY, geom geometry);
    CREATE TABLE streets (name text PRIMARY KEY, geom geometry);
    CREATE TABLE vocabulary (topic text, term text);
    CREATE REGION R AS bbox(-73.995, 40.722, -73.948, 40.752)";

const STREAMS: &str = "
    CREATE TOPIC MODEL themes FROM WEIGHTS (SELECT topic, term, 1 FROM vocabulary);
    CREATE STREAM posts (
        time timestamptz, text text, loc geometry(Point, 4326),
        topic text GENERATED ALWAYS AS (topic_of(text, 'themes')),
        district text GENERATED ALWAYS AS (region_of(loc, 'districts', 'name'))
    ) WITH (retention = '1 hour');
    CREATE STREAM taxis (
        time timestamptz, vehicle int, fare float8, loc geometry(Point, 4326),
        streetName text GENERATED ALWAYS AS (nearest_of(loc, 'streets', 'name')),
        district text GENERATED ALWAYS AS (region_of(loc, 'districts', 'name'))
    ) WITH (retention = '1 hour')";

/// The paper's two scenarios, a geofence, the taxis' crossings between districts, and a roll-up.
const SCENARIOS: &str = "
CREATE CONTINUOUS QUERY taxi_service AS SELECT Count(), streetName, minute
FROM taxis
WHERE loc INSIDE R
  AND time AFTER '10 mins ago'
GROUP BY streetName, minute
ORDER BY minute DESC, Count() DESC
SYNC 2 seconds;
CREATE CONTINUOUS QUERY hot_topics AS SELECT Count(), topic, minute
FROM posts
WHERE loc INSIDE R
  AND time AFTER '10 mins ago'
GROUP BY topic, minute
ORDER BY Count() DESC
SYNC 2 seconds;
CREATE CONTINUOUS QUERY geofence AS SELECT vehicle, fare, loc
FROM taxis [PARTITION BY vehicle ROWS 1]
WHERE loc INSIDE R
ORDER BY vehicle
SYNC 1 second;
CREATE CONTINUOUS QUERY border_crossings AS SELECT * FROM crossings('taxis', 'vehicle', 'districts', 'name');
CREATE CONTINUOUS QUERY roll_up INTO taxi_minutes WITH (lateness = '5 seconds', since = '10 minutes ago') AS
SELECT now() - interval '1 minute' AS time, district, count(DISTINCT vehicle) AS taxis
FROM taxis [RANGE 1 minute SLIDE 1 minute]
GROUP BY district";

/// What to try, and why.
const TOUR: &[(&str, &str)] = &[
    (
        "How many, and about what, in region R in the last ten minutes?",
        "SELECT Count(), topic FROM posts WHERE loc INSIDE R AND time AFTER '10 mins ago' GROUP BY topic ORDER BY 1 DESC;",
    ),
    (
        "What do people say within 500 metres of a point?",
        "SELECT topic, TopK(5) FROM posts WHERE loc INSIDE circle(-73.97, 40.737, 500) GROUP BY topic;",
    ),
    (
        "Where is it raining, minute by minute?",
        "SELECT z.name, minute, Count() FROM posts s JOIN districts z ON s.loc INSIDE z.geom WHERE text CONTAINS 'rain' GROUP BY 1, 2 ORDER BY 2 DESC, 3 DESC LIMIT 8;",
    ),
    (
        "Which taxis have just crossed from one district into another?",
        "SELECT time, key AS vehicle, event, zone FROM crossings('taxis', 'vehicle', 'districts', 'name') ORDER BY time DESC LIMIT 6;",
    ),
    (
        "How many were in each district, minute by minute? A continuous query keeps this roll-up.",
        "SELECT * FROM taxi_minutes ORDER BY time DESC, taxis DESC LIMIT 9;",
    ),
    (
        "Watch a query refresh every second (Ctrl-C stops it):",
        "COPY (SELECT Count(), round(avg(fare)::numeric, 2) FROM taxis WHERE loc INSIDE R AND time AFTER '10 seconds ago' SYNC 1 second) TO STDOUT;",
    ),
    (
        "Listen to a continuous query (psql shows notifications after each command):",
        "LISTEN hot_topics; SELECT * FROM hot_topics LIMIT 5 \\watch 2",
    ),
];

async fn advance(session: &mut Session, city: &mut City, now: Micros) -> stardb_types::Result<()> {
    let [taxis, posts] = city.rows_until(now);
    submit(session, "COPY taxis (time, vehicle, fare, loc) FROM STDIN", &taxis).await?;
    submit(session, "COPY posts (time, text, loc) FROM STDIN", &posts).await
}

pub async fn run(options: Demo) -> anyhow::Result<()> {
    let server = Server::start(&options.node(None)).await?;
    let node = server.frontend().node.clone();
    let address = server.address()?;
    let mut others = Vec::new();
    for _ in 1..options.nodes {
        others.push(Server::start(&options.node(node.peer_address().map(|peer| peer.to_string()))).await?);
    }
    let mut session = Session::new(
        server.frontend().clone(),
        Login { user: "star".into(), is_administrator: true, ..Login::default() },
    )?;
    let mut city = City::new(node.now() - HISTORY);
    submit(&mut session, TABLES, "").await?;
    for (table, rows) in
        [("districts", City::districts()), ("streets", City::streets()), ("vocabulary", City::vocabulary())]
    {
        submit(&mut session, &format!("COPY {table} FROM STDIN"), &rows).await?;
    }
    submit(&mut session, STREAMS, "").await?;
    advance(&mut session, &mut city, node.now()).await?;
    submit(&mut session, SCENARIOS, "").await?;

    println!("A simulated city is streaming in.\n");
    if let Some(address) = server.console() {
        println!("Open http://{address} for the map.");
        println!("Its vector tiles, for a map of your own, are at http://{address}/tiles/taxis.json\n");
    }
    println!("To ask in SQL, connect from another terminal:\n");
    println!("    psql -h {} -p {} -U star\n", address.ip(), address.port());
    TOUR.iter().for_each(|(purpose, line)| println!("{purpose}\n\n    {line}\n"));

    let feed = async {
        loop {
            tokio::time::sleep(TICK).await;
            // The user may have dropped or changed a stream, and can go on without the feed.
            if let Err(error) = advance(&mut session, &mut city, node.now()).await {
                tracing::warn!(error = %session.fail(error), "the city has stopped");
                return std::future::pending().await;
            }
        }
    };
    tokio::select! {
        outcome = server.run() => outcome,
        outcome = feed => outcome,
    }
}

/// Runs statements as one transaction, giving `rows` to a COPY.
async fn submit(session: &mut Session, sql: &str, rows: &str) -> stardb_types::Result<()> {
    for statement in syntax::parse(sql)? {
        if let Reply::CopyIn(mut copy) = session.execute(&statement, Parameters::default()).await? {
            session.copy_data(&mut copy, rows.as_bytes()).await?;
            session.copy_done(*copy).await?;
        }
        session.finish_statement().await?;
    }
    session.sync().await
}
