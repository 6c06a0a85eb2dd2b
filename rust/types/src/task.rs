//! Tasks: the work in progress that `/state` shows.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::json::union;
use crate::{CommandId, Instance, InstanceId, ModelId, NodeId, RunnerId, Shard, TaskId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Task {
    pub task_id: TaskId,
    #[serde(default)]
    pub task_status: TaskStatus,
    pub instance_id: InstanceId,
    #[serde(skip_serializing)]
    pub kind: TaskKind,
}
union!(struct Task);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum TaskStatus {
    #[default]
    Pending,
    Running,
    Complete,
    TimedOut,
    Failed,
    Cancelled,
}

impl TaskStatus {
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TaskKind {
    TextGeneration(GenerationTask),
    ImageGeneration(GenerationTask),
    ImageEdits(GenerationTask),
    CreateRunner { bound_instance: BoundInstance },
    DownloadModel { shard_metadata: Shard },
    ConnectToGroup,
    LoadModel,
    StartWarmup,
    CancelTask { cancelled_task_id: TaskId, runner_id: RunnerId },
    Shutdown { runner_id: RunnerId },
}

impl TaskKind {
    /// The request behind this task, if a client made one.
    pub fn generation_mut(&mut self) -> Option<&mut GenerationTask> {
        match self {
            Self::TextGeneration(task) | Self::ImageGeneration(task) | Self::ImageEdits(task) => {
                Some(task)
            }
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GenerationTask {
    pub command_id: CommandId,
    pub task_params: TaskParams,
    pub error_type: Option<String>,
    pub error_message: Option<String>,
}

impl GenerationTask {
    pub fn new(command_id: CommandId, task_params: TaskParams) -> Self {
        Self { command_id, task_params, error_type: None, error_message: None }
    }
}

/// A request as exo's clients see it, kept as given in either key style.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TaskParams(pub Arc<Map<String, Value>>);

impl TaskParams {
    /// What our own tasks show: the model, and never the prompt.
    pub fn for_model(model: &ModelId) -> Self {
        Self::of([("model", model.as_str().into()), ("input", Value::Array(Vec::new()))])
    }

    pub fn for_image_model(model: &ModelId) -> Self {
        Self::of([("model", model.as_str().into()), ("prompt", "".into())])
    }

    fn of(fields: [(&str, Value); 2]) -> Self {
        Self(Arc::new(fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect()))
    }

    pub fn model(&self) -> Option<&str> {
        self.0.get("model")?.as_str()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BoundInstance {
    pub instance: Arc<Instance>,
    pub bound_runner_id: RunnerId,
    pub bound_node_id: NodeId,
}
