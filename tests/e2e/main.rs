//! End-to-end tests: each starts the real binary and speaks to it through tokio-postgres.

mod access;
mod adapting;
mod approximate;
mod cluster;
mod commits;
mod composed;
mod connectors;
mod corrections;
mod crash;
mod delivery;
mod docs;
mod driver;
mod event_time;
mod fairness;
mod formats;
mod fuzzed;
mod indexes;
#[cfg(debug_assertions)]
mod large;
mod layers;
mod limits;
mod live;
mod load;
mod locks;
mod many;
mod operations;
mod parquet_copy;
mod plans;
mod posting;
mod scripts;
mod server;
mod spilling;
mod startup;
mod stopping;
mod stored;
mod tenants;
mod tiles;
#[cfg(debug_assertions)]
mod times;
