//! End-to-end tests: each starts the real binary and speaks to it through tokio-postgres.

mod access;
mod adapting;
mod approximate;
mod cluster;
mod crash;
mod delivery;
mod docs;
mod driver;
mod fairness;
mod indexes;
mod live;
mod load;
mod plans;
mod scripts;
mod server;
