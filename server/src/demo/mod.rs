//! `stardb demo`: a server in memory, a simulated city streaming into it, and lines to try.

mod city;

use std::time::Duration;

use stardb_cluster::{Reply, Session};
use stardb_planner::{Parameters, syntax};
use stardb_storage::Micros;

use self::city::City;
use crate::options::Demo;
use crate::server::Server;

const TICK: Duration = Duration::from_millis(250);
const HISTORY: Micros = 12 * 60 * 1_000_000;

const SCHEMA: &str = "
    CREATE STREAM stream (
        time timestamptz, vehicle int, lon float8, lat float8, streetName text, topic text, fare float8, text text,
        loc geometry(Point, 4326) GENERATED ALWAYS AS (ST_Point(lon, lat, 4326))
    ) WITH (retention = '1 hour');
    CREATE TABLE zones (name text PRIMARY KEY, geom geometry);
    CREATE REGION R AS bbox(-74.00, 40.73, -73.97, 40.77);";

const CONTINUOUS_QUERY: &str = "
    CREATE CONTINUOUS QUERY busiest AS
        SELECT z.name, Count() FROM stream s JOIN zones z ON s.loc INSIDE z.geom
        WHERE time AFTER '1 minute ago' GROUP BY 1 ORDER BY 2 DESC LIMIT 3 SYNC 2 seconds";

/// What to try, and why.
const TOUR: &[(&str, &str)] = &[
    (
        "How many, and about what, in region R in the last ten minutes?",
        "SELECT Count(), topic FROM stream WHERE loc INSIDE R AND time AFTER '10 mins ago' GROUP BY topic ORDER BY 1 DESC;",
    ),
    (
        "What do people say within 500 metres of a point?",
        "SELECT topic, TopK(5) FROM stream WHERE loc INSIDE circle(-73.985, 40.75, 500) GROUP BY topic;",
    ),
    (
        "Where is it raining, minute by minute?",
        "SELECT z.name, minute, Count() FROM stream s JOIN zones z ON s.loc INSIDE z.geom WHERE text CONTAINS 'rain' GROUP BY 1, 2 ORDER BY 2 DESC, 3 DESC LIMIT 8;",
    ),
    (
        "Watch a query refresh every second (Ctrl-C stops it):",
        "COPY (SELECT Count(), round(avg(fare)::numeric, 2) FROM stream WHERE loc INSIDE R AND time AFTER '10 seconds ago' SYNC 1 second) TO STDOUT;",
    ),
    (
        "Listen to a continuous query (psql shows notifications after each command):",
        "LISTEN busiest; SELECT * FROM busiest \\watch 2",
    ),
];

pub async fn run(options: Demo) -> anyhow::Result<()> {
    let server = Server::start(&options.into()).await?;
    let (node, address) = (server.node().clone(), server.address()?);
    let mut session = Session::new(node.clone(), "star", "star", true, &[])?;
    let mut city = City::new(node.now() - HISTORY);
    submit(&mut session, SCHEMA, "").await?;
    submit(&mut session, "COPY zones FROM STDIN", &City::zones()).await?;
    submit(&mut session, "COPY stream FROM STDIN", &city.rows_until(node.now())).await?;
    submit(&mut session, CONTINUOUS_QUERY, "").await?;

    println!("A simulated city is streaming in. Connect from another terminal:\n");
    println!("    psql -h {} -p {} -U star\n", address.ip(), address.port());
    TOUR.iter().for_each(|(purpose, line)| println!("{purpose}\n\n    {line}\n"));

    let feed = async {
        loop {
            tokio::time::sleep(TICK).await;
            // The user may have dropped or changed the stream, and can go on without the feed.
            if let Err(error) = submit(
                &mut session,
                "COPY stream (time, vehicle, lon, lat, streetName, topic, fare, text) FROM STDIN",
                &city.rows_until(node.now()),
            )
            .await
            {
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
async fn submit(session: &mut Session, sql: &str, rows: &str) -> stardb_planner::Result<()> {
    for statement in syntax::parse(sql)? {
        if let Reply::CopyIn(mut copy) = session.execute(&statement, Parameters::default()).await? {
            session.copy_data(&mut copy, rows.as_bytes()).await?;
            session.copy_done(*copy).await?;
        }
        session.finish_statement().await?;
    }
    session.sync().await
}
