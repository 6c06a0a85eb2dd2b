//! Runs the real cluster machine on simulated time, networks, disks and runners.

mod chaos;
mod files;
mod handover;
mod history;
mod idle;
mod links;
mod scenarios;
mod sim;
