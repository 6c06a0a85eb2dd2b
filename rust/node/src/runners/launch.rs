//! Fetches a runner's files, starts its process, and works out what to tell it.

use std::io::ErrorKind::{NotFound, PermissionDenied};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use exo_cluster::{RunnerEvent, placement};
use exo_types::runner::RunnerSpec;
use exo_types::{Instance, Rank, RunnerStatus, Shard, ShardKind};
use tokio::process::{Child, Command};

use super::budgets::Budgets;
use super::runner::Runner;
use crate::catalog::Catalog;
use crate::cluster::Cluster;
use crate::config::NodeConfig;
use crate::downloads::{DownloadError, Downloads};
use crate::revisions::Revisions;

const NO_BACKEND: &str =
    "MLX is not installed, so this node cannot run models; `uv sync --extra mlx` installs it";

pub(super) struct Launcher<'a> {
    pub config: &'a NodeConfig,
    pub cluster: &'a Cluster,
    pub catalog: &'a Catalog,
    pub downloads: &'a Downloads,
    pub revisions: &'a Arc<Revisions>,
    pub budgets: &'a Budgets,
}

impl Launcher<'_> {
    /// Starts the process once its files are here, the machine has said to launch it, and the
    /// other runners have made room.
    pub async fn launch(&self, runner: &Arc<Runner>) -> Result<(Child, RunnerSpec), RunnerStatus> {
        let Some(rank) = runner.instance.rank_on(&self.cluster.id) else {
            return Err(RunnerStatus::failed("the instance has no rank on this node", true));
        };
        let Some((program, arguments)) = self.config.runner_command.split_first() else {
            return Err(RunnerStatus::failed(NO_BACKEND, true));
        };
        let card = &rank.shard.model_card;
        self.revisions.catch_up(card).await;
        let speculates = self.config.speculation && !rank.shard.model_card.makes_images();
        let wants_draft_head = speculates && samples(rank.shard);
        if wants_draft_head {
            self.downloads.begin_draft_head(rank.shard);
        }
        let failed = |error: DownloadError| RunnerStatus::failed(error.message, error.permanent);
        let adapter_dir = self.downloads.ensure_adapter(rank.shard).await.map_err(failed)?;
        let model_dir = self.downloads.ensure(rank.shard.clone()).await.map_err(failed)?;
        let is_split = rank.shard.world_size > 1;
        self.revisions.enlist(&runner.id, card.weights_id(), &model_dir, is_split).await?;
        if let Some(dir) = &adapter_dir {
            self.revisions.enlist(&runner.id, &card.model_id, dir, is_split).await?;
        }
        let mut tower_dir = None;
        let mut draft_model = None;
        if rank.shard.device_rank == 0 {
            tower_dir = self.downloads.ensure_tower(rank.shard).await;
            if speculates {
                draft_model = self.draft_folder().await;
            }
        }
        let mut draft_head_dir = None;
        if wants_draft_head {
            draft_head_dir = self.downloads.draft_head_folder(rank.shard).await;
        }
        runner.report(RunnerEvent::Prepared);
        runner.launch.notified().await;
        self.revisions.check_ranks(&runner.id, &runner.instance).await?;
        let reservation = placement::needs(&runner.instance)[&self.cluster.id];
        let budget = self.budgets.join(self.cluster, runner, reservation).await?;

        let child = Command::new(program)
            .args(arguments)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            // Ctrl-C at the terminal is for the node, which then stops its runners in order.
            .process_group(0)
            .kill_on_drop(true)
            .spawn()
            .map_err(|error| {
                let message = format!("cannot start the runner {program}: {error}");
                RunnerStatus::failed(message, matches!(error.kind(), NotFound | PermissionDenied))
            })?;
        *runner.pid.lock() = child.id();
        let mut spec = self.spec(&runner.instance, rank, model_dir, budget);
        spec.settings.context_limit = rank.shard.model_card.context_limit.map(|it| it as usize);
        spec.settings.draft_model = draft_model;
        spec.settings.tower_dir = tower_dir;
        spec.settings.draft_head_dir = draft_head_dir;
        spec.settings.adapter_dir = adapter_dir;
        Ok((child, spec))
    }

    /// Drafts only add speed, so a model runs without them if they cannot be had.
    async fn draft_folder(&self) -> Option<PathBuf> {
        let name = self.config.draft_model.as_ref()?;
        let cause = match self.catalog.look_up(name).await {
            Ok(card) => match self.downloads.ensure(Shard::whole(card.into())).await {
                Ok(folder) => return Some(folder),
                Err(error) => error.message,
            },
            Err(error) => error.to_string(),
        };
        tracing::warn!("cannot use the draft model {name}: {cause}");
        None
    }

    fn spec(
        &self,
        instance: &Instance,
        rank: Rank<'_>,
        model_dir: PathBuf,
        budget: u64,
    ) -> RunnerSpec {
        let node = &self.cluster.id;
        let mut ring = instance.ring(node, self.config.cluster_key.clone());
        if !self.config.interfaces.is_empty()
            && let Some(ring) = &mut ring
            && let Some(own) = ring.hosts.get_mut(rank.shard.device_rank)
            && let Some(dialled) = dialled_address(instance, rank.shard.device_rank)
        {
            *own = dialled;
        }
        RunnerSpec {
            group: instance.runners().next().unwrap_or(rank.runner).to_string(),
            model_dir,
            rank: rank.shard.device_rank,
            world_size: rank.shard.world_size,
            split: rank.shard.split(),
            ring,
            settings: self.config.engine_settings(Some(budget)),
        }
    }
}

fn samples(shard: &Shard) -> bool {
    match shard.kind {
        ShardKind::Pipeline => shard.device_rank + 1 == shard.world_size,
        _ => shard.device_rank == 0,
    }
}

/// Where the previous rank looks for this one: with `--interface`, the only address to listen on.
fn dialled_address(instance: &Instance, rank: usize) -> Option<SocketAddr> {
    let ranks = instance.ranks();
    let previous = match rank {
        0 => ranks.last()?,
        _ => ranks.get(rank - 1)?,
    };
    let hosts = instance.hosts_by_node().get(previous.node)?;
    hosts.get(rank).map(|&host| host.into())
}
