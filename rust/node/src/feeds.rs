//! The tasks that turn time, the network and the downloader into the machine's inputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_cluster::timing::TICK;
use exo_cluster::{Departure, Input, is_ongoing};
use exo_net::{Event, Events, Inbox, LastValue, Loss, Warning};
use exo_types::{Download, ModelId};
use tokio::time::MissedTickBehavior;

use crate::driver::{CLUSTER_TOPIC, Driver};
use crate::error::Result;
use crate::home::ID_FILE;
use crate::{journal, store, warnings};

pub(crate) const TELEMETRY_KEY: &str = "telemetry";

/// The machine has its first inputs by the time that this returns.
pub(crate) fn start(driver: &Arc<Driver>, events: Events) -> Result<()> {
    let mut changes = driver.net.storage().changes();
    store::reload(driver);
    let owner = driver.clone();
    driver.spawn(async move {
        while changes.changed().await.is_ok() {
            store::reload(&owner);
        }
    });
    if driver.config.worker {
        follow_downloads(driver);
        driver.spawn(follow_paths(driver.clone()));
    }
    driver.spawn(follow_telemetry(driver.clone(), driver.net.values().watch(TELEMETRY_KEY)?));
    driver.spawn(follow_network(driver.clone(), events));
    driver.spawn(tick(driver.clone()));
    driver.spawn(warnings::log_hazards(driver.clone()));
    Ok(())
}

async fn tick(driver: Arc<Driver>) {
    let mut ticks = tokio::time::interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        driver.input(Input::Tick);
    }
}

async fn follow_network(driver: Arc<Driver>, mut events: Events) {
    while let Some(event) = events.recv().await {
        match event {
            Event::PeerUp { node } => driver.input(Input::PeerUp(node.into())),
            Event::PeerDown { node, loss } => {
                let departure = match loss {
                    Loss::Closed => Departure::Closed,
                    Loss::Silent => Departure::Silent,
                };
                driver.input(Input::PeerDown(node.into(), departure));
            }
            Event::Message { from, topic, payload } if topic == CLUSTER_TOPIC => {
                match serde_json::from_slice(&payload) {
                    Ok(message) => driver.input(Input::Message { from: from.into(), message }),
                    Err(_) => driver.warnings.add(unreadable(&from)),
                }
            }
            Event::Message { .. } => {}
            Event::Warning(warning @ Warning::DuplicateNodeId { .. }) => {
                let file = driver.config.folders.data.join(ID_FILE);
                driver.warnings.add(format!("{warning} (this node's id is in {})", file.display()));
            }
            Event::Warning(warning) => driver.warnings.add(warning.to_string()),
            Event::Resolved(warning) => driver.warnings.remove(&warning.to_string()),
        }
    }
}

fn unreadable(node: &str) -> String {
    format!("node {node} sends messages that this node cannot read; is it another version of exo?")
}

async fn follow_telemetry(driver: Arc<Driver>, mut values: Inbox<LastValue>) {
    while let Some(LastValue { node, value, .. }) = values.recv().await {
        let Some(value) = value.filter(|_| node != driver.id.as_str()) else { continue };
        match serde_json::from_str(&value) {
            Ok(telemetry) => driver.input(Input::Telemetry(node.into(), telemetry)),
            Err(_) => driver.warnings.add(unreadable(&node)),
        }
    }
}

async fn follow_paths(driver: Arc<Driver>) {
    let mut paths = driver.net.paths();
    loop {
        let mut edges = std::collections::BTreeSet::new();
        for (node, paths) in paths.borrow_and_update().iter() {
            edges.extend(paths.iter().map(|path| (node.as_str().into(), path.address)));
        }
        driver.input(Input::Edges(edges));
        if paths.changed().await.is_err() {
            return;
        }
    }
}

/// Reports when a download starts, stops or ends. Its progress in between is telemetry.
fn follow_downloads(driver: &Arc<Driver>) {
    let mut statuses = driver.downloads.statuses();
    let mut reported: BTreeMap<ModelId, Arc<Download>> = BTreeMap::new();
    let (owner, mut is_first) = (driver.clone(), true);
    let mut report = move |latest: BTreeMap<ModelId, Download>| {
        // What is on the disk at the start is no news.
        if !std::mem::take(&mut is_first) {
            let news = latest.iter().filter_map(|(model, now)| {
                journal::download_news(reported.get(model).map(Arc::as_ref), now)
            });
            news.for_each(journal::Entry::log);
        }
        reported.retain(|model, old| is_ongoing(old) && latest.get(model).is_some_and(is_ongoing));
        for (model, download) in latest {
            reported.entry(model).or_insert_with(|| Arc::new(download));
        }
        owner.input(Input::Downloads(reported.values().cloned().collect()));
    };
    let first = statuses.borrow_and_update().clone();
    report(first);
    driver.spawn(async move {
        while statuses.changed().await.is_ok() {
            let latest = statuses.borrow_and_update().clone();
            report(latest);
        }
    });
}
