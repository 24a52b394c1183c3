//! Storage against its naive twins, on seeded random input.

mod durability;
mod fixture;
mod lookups;
mod regions;
mod replicas;
mod scans;

mod stray_times;
mod upkeep;
