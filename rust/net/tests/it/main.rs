//! Nodes on real sockets: in this process, in child processes and in network namespaces.

mod data;
mod faults;
mod joining;
mod process;
mod ring;
mod streams;
mod support;
mod trust;
