//! Vector tiles from the HTTP port.

use std::f64::consts::PI;

use prost::Message;
use rand::prelude::*;

use crate::cluster::Cluster;
use crate::server::{Server, seeds};

#[derive(Message)]
struct Tile {
    #[prost(message, repeated, tag = 3)]
    layers: Vec<Layer>,
}

#[derive(Message, PartialEq)]
pub struct Layer {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(message, repeated, tag = 2)]
    features: Vec<Feature>,
    #[prost(string, repeated, tag = 3)]
    keys: Vec<String>,
    #[prost(message, repeated, tag = 4)]
    values: Vec<Property>,
}

#[derive(Message, PartialEq)]
struct Feature {
    #[prost(uint32, repeated, tag = 2)]
    tags: Vec<u32>,
    #[prost(uint32, tag = 3)]
    kind: u32,
    #[prost(uint32, repeated, tag = 4)]
    geometry: Vec<u32>,
}

#[derive(Message, PartialEq)]
struct Property {
    #[prost(string, tag = 1)]
    text: String,
    #[prost(uint64, tag = 5)]
    number: u64,
}

impl Layer {
    pub fn fetch(server: &Server, path: &str, login: &str) -> Self {
        let (status, _, body) = server.request(path, login, "");
        assert_eq!(status, 200, "{path}: {}", String::from_utf8_lossy(&body));
        Tile::decode(&body[..]).unwrap().layers.pop().unwrap_or_default()
    }

    /// How many rows its features stand for.
    pub fn rows(&self) -> u64 {
        let count = |feature: &Feature| match feature.tags[..] {
            [key, value] if self.keys[key as usize] == "count" => self.values[value as usize].number,
            _ => 1,
        };
        self.features.iter().map(count).sum()
    }
}

fn tile_of(lon: f64, lat: f64, zoom: u32) -> (u32, u32) {
    let index = |share: f64| ((share * f64::from(1 << zoom)) as u32).min((1 << zoom) - 1);
    (index(lon / 360.0 + 0.5), index(0.5 - lat.to_radians().tan().asinh() / (2.0 * PI)))
}

#[tokio::test]
async fn the_counts_of_a_tile_add_up_to_the_rows_inside_it() {
    for (seed, nodes) in seeds("TILE_SEEDS", 0..2).zip([1, 3].into_iter().cycle()) {
        let mut random = StdRng::seed_from_u64(seed);
        let cluster = Cluster::start(nodes, &["--http=127.0.0.1:0"]);
        let client = cluster.connect().await;
        client.rows("CREATE STREAM s (time timestamptz, n int, text text, loc geometry(Point, 4326))").await;
        // Rounding puts many on the edges of tiles.
        let mut row = |n: u32| {
            let (x, y, spread) =
                *[(0.0, 0.0, 2.0), (-74.0, 40.7, 0.02), (179.0, -60.0, 1.0)].choose(&mut random).unwrap();
            let places = *[1.0, 1e6, 1e6].choose(&mut random).unwrap();
            let mut near =
                |centre: f64| (centre * places + random.random_range(-spread..spread) * places).round() / places;
            (n, near(x), near(y))
        };
        let mut rows = Vec::from_iter((0..60_000).map(&mut row));
        let line =
            |(n, x, y): &(u32, f64, f64)| format!("2024-01-01 {:02}:00\t{n}\tw{}\tPOINT({x} {y})\n", n % 10, n % 2);
        client.copy("COPY s FROM STDIN", String::from_iter(rows.iter().map(line))).await.unwrap();
        for change in ["CHECKPOINT", "DELETE FROM s WHERE n < 1000"] {
            client.rows(change).await;
            rows.retain(|row| change == "CHECKPOINT" || row.0 >= 1000);
            for zoom in [0, 1, 3, 7, 10, 13, 17, 24] {
                let (_, lon, lat) = *rows.choose(&mut random).unwrap();
                let (x, y) = tile_of(lon, lat, zoom);
                let inside = || rows.iter().filter(|row| tile_of(row.1, row.2, zoom) == (x, y));
                for (filter, expected) in [
                    ("", inside().count()),
                    ("?contains=w1", inside().filter(|row| row.0 % 2 == 1).count()),
                    ("?after=2024-01-01+02:30", inside().filter(|row| row.0 % 10 > 2).count()),
                ] {
                    let path = format!("/tiles/s/{zoom}/{x}/{y}.mvt{filter}");
                    assert_eq!(
                        Layer::fetch(&cluster.nodes[0], &path, "star:").rows(),
                        expected as u64,
                        "{seed} {path}"
                    );
                }
            }
            let cells = format!(
                "SELECT quadtree_cell(loc, {}), count(*) FROM s GROUP BY 1 ORDER BY 1",
                random.random_range(4..16)
            );
            assert_eq!(
                client.rows(&cells).await,
                client.rows(&format!("SET LOCAL star.use_indexes = off; {cells}")).await
            );
        }
    }
}

#[tokio::test]
async fn any_relation_with_a_geometry_has_tiles() {
    let server = Server::start(&["--http=127.0.0.1:0", "--http-origin=https://maps.example.com"]);
    let client = server.connect().await;
    let setup = "CREATE TABLE \"a zone\" (name text, geom geometry(Geometry, 3857)); CREATE TABLE bare (n int);
        INSERT INTO \"a zone\" VALUES ('wide', ST_TileEnvelope(1, 0, 0)), ('none', NULL), ('spot', ST_Point(-9e6, 9e6, 3857));
        CREATE VIEW v AS SELECT name, ST_Transform(geom, 4326)::geography AS place FROM \"a zone\" WHERE name = 'spot';
        CREATE STREAM s (text text, loc geometry); INSERT INTO s VALUES ('it''s', 'LINESTRING(-100 40,-90 50)');
        CREATE CONTINUOUS QUERY q AS SELECT loc FROM s";
    client.rows(setup).await;
    let fetch = |path: &str| Layer::fetch(&server, path, "star:");
    let kinds = |path: &str| Vec::from_iter(fetch(path).features.iter().map(|feature| feature.kind));
    assert_eq!(
        [kinds("/tiles/a%20zone/0/0/0.mvt"), kinds("/tiles/v/0/0/0.mvt"), kinds("/tiles/q/1/0/0.mvt")],
        [&[3, 1][..], &[1], &[2]]
    );
    let own = "SELECT encode(ST_AsMVT(t, 'a zone'), 'hex') FROM (SELECT name, ST_AsMVTGeom(geom, ST_TileEnvelope(0, 0, 0)) FROM \"a zone\") t";
    let own = client.rows(own).await.remove(0);
    let own =
        Vec::from_iter((0..own.len()).step_by(2).map(|digit| u8::from_str_radix(&own[digit..digit + 2], 16).unwrap()));
    assert_eq!(Tile::decode(&own[..]).unwrap().layers, [fetch("/tiles/a%20zone/0/0/0.mvt")]);
    assert_eq!(fetch("/tiles/s/0/0/0.mvt?contains=it's").rows(), 1);
    assert_eq!(fetch("/tiles/s/0/0/0.mvt?contains=x'+OR+'a'='a").rows(), 0);
    let description = server.get("/tiles/s.json?after=10+mins+ago", "star:").1;
    assert!(description.contains("http://localhost/tiles/s/{z}/{x}/{y}.mvt?after=10+mins+ago"), "{description}");
    for (path, status) in [
        ("s/1/2/0.mvt", 404),
        ("s/25/0/0.mvt", 404),
        ("s/0/0/0.png", 404),
        ("missing.json", 404),
        ("bare/0/0/0.mvt", 400),
        ("v/0/0/0.mvt?after=1+hour+ago", 400),
        ("s/0/0/0.mvt?after=soon", 400),
        ("s/0/0/0.mvt?limit=1", 400),
    ] {
        assert_eq!(server.get(&format!("/tiles/{path}"), "star:").0, status, "{path}");
    }
    let from = |path: &str, site: &str| server.request(path, "star:", &format!("Origin: https://{site}\r\n"));
    assert!(
        from("/tiles/s.json", "maps.example.com").1.contains("access-control-allow-origin: https://maps.example.com")
    );
    assert_eq!([from("/tiles/s.json", "other.example.com").0, from("/metrics", "maps.example.com").0], [403, 403]);
}
