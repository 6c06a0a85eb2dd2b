//! The Dense modules of sentence-transformers, which project a pooled vector.

use serde::Deserialize;
use serde_json::Value;

use crate::architectures::{architecture, is_encoder};
use crate::keys::{Keys, Result, Size, require};

/// Where the first and the second are kept.
pub const DENSE_FOLDERS: [&str; 2] = ["2_Dense", "3_Dense"];
pub(crate) const DENSE_CONFIGS: [&str; 2] = ["2_Dense/config.json", "3_Dense/config.json"];
/// In each of those folders.
pub const DENSE_WEIGHTS: &str = "model.safetensors";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DenseConfig {
    /// One of [`DENSE_FOLDERS`], or else the name of a matrix among the model's own weights.
    pub folder: &'static str,
    pub out_features: usize,
    pub bias: bool,
    /// Otherwise it has no activation.
    pub tanh: bool,
}

#[derive(Deserialize)]
struct DenseKeys {
    out_features: Size,
    bias: Option<bool>,
    activation_function: Option<String>,
    module_input_name: Option<String>,
    module_output_name: Option<String>,
    #[serde(default)]
    use_residual: bool,
}

impl DenseConfig {
    /// Converting EmbeddingGemma for MLX moves its two modules into the model's own weights, and
    /// drops their folders. Unset for any other model.
    pub fn of_converted(config: &Value) -> Option<[Self; 2]> {
        let is_gemma = architecture(config) == Ok("gemma3") && is_encoder(config);
        let width = Size::deserialize(&config["hidden_size"]).ok().filter(|_| is_gemma)?.get();
        let module = |folder, out_features| Self { folder, out_features, bias: false, tanh: false };
        Some([module("dense.0", 4 * width), module("dense.1", width)])
    }

    pub fn has_own_file(&self) -> bool {
        DENSE_FOLDERS.contains(&self.folder)
    }

    /// `file` is the folder's `config.json`, or null.
    pub(crate) fn parse(folder: &'static str, file: &Value) -> Result<Self> {
        if file.is_null() {
            return Err(format!("{folder}/config.json is missing"));
        }
        Self::read(folder, Keys(file)).map_err(|reason| format!("{folder}/config.json: {reason}"))
    }

    fn read(folder: &'static str, keys: Keys) -> Result<Self> {
        let keys: DenseKeys = keys.read()?;
        require("module_input_name", &keys.module_input_name, "sentence_embedding")?;
        require("module_output_name", &keys.module_output_name, "sentence_embedding")?;
        if keys.use_residual {
            return Err("use_residual is not supported".into());
        }
        let class = keys.activation_function.as_deref().and_then(|path| path.rsplit('.').next());
        let tanh = match class {
            None | Some("Tanh") => true,
            Some("Identity") => false,
            Some(other) => {
                return Err(format!("activation_function {other:.100} is not supported"));
            }
        };
        let bias = keys.bias.unwrap_or(true);
        Ok(Self { folder, out_features: keys.out_features.get(), bias, tanh })
    }
}
