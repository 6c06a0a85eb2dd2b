//! How a model makes one vector or one score of a text, as the files of sentence-transformers say.

use std::path::Path;

use serde_json::Value;

use crate::architectures::is_encoder;
use crate::dense::{DENSE_CONFIGS, DENSE_FOLDERS, DENSE_WEIGHTS, DenseConfig};
use crate::error::CheckpointError;
use crate::gguf::is_gguf;
use crate::json::parse_json;
use crate::scorer::{LOGIT_SCORE, Scorer, classifier_class};
use crate::text_file::read_text;

const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const INPUT: &str = "sentence_bert_config.json";
pub const EMBEDDING_FILES: [&str; 6] =
    [MODULES, POOLING, INPUT, LOGIT_SCORE, DENSE_CONFIGS[0], DENSE_CONFIGS[1]];
const KNOWN_MODULES: [&str; 5] = ["Transformer", "Pooling", "Dense", "Normalize", "LogitScore"];

/// How the rows of a text's last hidden state become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Max,
    Mean,
    /// The sum over the square root of the number of rows.
    MeanSqrtLen,
    /// Row *n* counts *n* times.
    WeightedMean,
}

/// By the value of `pooling_mode`, and by the older flag.
const POOLINGS: [(&str, &str, Pooling); 6] = [
    ("cls", "pooling_mode_cls_token", Pooling::First),
    ("lasttoken", "pooling_mode_lasttoken", Pooling::Last),
    ("max", "pooling_mode_max_tokens", Pooling::Max),
    ("mean", "pooling_mode_mean_tokens", Pooling::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Pooling::MeanSqrtLen),
    ("weightedmean", "pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EmbeddingSettings {
    pub pooling: Pooling,
    /// The longest input that the model is meant for, where it says.
    pub max_tokens: Option<usize>,
    pub lowercase: bool,
    /// The modules that follow the pooling, in order.
    pub dense: [Option<DenseConfig>; DENSE_FOLDERS.len()],
    /// Set for a reranker, whose result is a score.
    pub scorer: Option<Scorer>,
}

impl EmbeddingSettings {
    /// With nothing but the pooling.
    pub fn new(pooling: Pooling) -> Self {
        Self {
            pooling,
            max_tokens: None,
            lowercase: false,
            dense: Default::default(),
            scorer: None,
        }
    }

    /// Of a whole vector.
    pub fn dimensions(&self, hidden_size: usize) -> usize {
        self.dense.iter().flatten().next_back().map_or(hidden_size, |dense| dense.out_features)
    }

    /// Unset for a model that generates text.
    pub fn in_folder(dir: &Path, config: &Value) -> Result<Option<Self>, CheckpointError> {
        if is_gguf(dir) {
            return Ok(Self::of_gguf(config));
        }
        let mut files = EMBEDDING_FILES.map(|_| None);
        for (text, name) in files.iter_mut().zip(EMBEDDING_FILES) {
            *text = read_text(&dir.join(name))?;
        }
        let unsupported = |reason| CheckpointError::Unsupported { dir: dir.to_owned(), reason };
        let files = files.each_ref().map(|text| text.as_deref().map(str::as_bytes));
        let settings = Self::parse(config, files).map_err(unsupported)?;
        for dense in settings.iter().flat_map(|settings| settings.dense).flatten() {
            let file = format!("{}/{DENSE_WEIGHTS}", dense.folder);
            if dense.has_own_file() && !dir.join(&file).is_file() {
                let reason = format!("{file} is missing (PyTorch files are not supported)");
                return Err(unsupported(reason));
            }
        }
        Ok(settings)
    }

    /// From the config of a [`crate::GgufLayout`].
    pub fn of_gguf(config: &Value) -> Option<Self> {
        let own = &config["gguf"];
        let pooling = pooling_in(own).ok().or(is_encoder(config).then_some(Pooling::Mean))?;
        let dense = std::array::from_fn(|at| {
            let out_features = own["dense"][at].as_u64()?.try_into().ok()?;
            Some(DenseConfig { folder: DENSE_FOLDERS[at], out_features, bias: false, tanh: false })
        });
        Some(Self { dense, ..Self::new(pooling) })
    }

    /// `files` has the contents of those of [`EMBEDDING_FILES`] that exist.
    pub fn parse(
        config: &Value,
        files: [Option<&[u8]>; EMBEDDING_FILES.len()],
    ) -> Result<Option<Self>, String> {
        let parse = |name: &str, text: Option<&[u8]>| match text {
            Some(text) => parse_json(text).map_err(|reason| format!("{name} is broken: {reason}")),
            None => Ok(Value::Null),
        };
        let [modules, pooling, input, logit_score, dense_files @ ..] = files;
        let modules = parse(MODULES, modules)?;
        let pooling = parse(POOLING, pooling)?;
        let input = parse(INPUT, input)?;
        let logit_score = parse(LOGIT_SCORE, logit_score)?;
        let listed = modules.as_array().map_or(&[][..], Vec::as_slice);
        let is_known = |kind: &&str| KNOWN_MODULES.contains(kind);
        if let Some(kind) = listed.iter().map(kind_of).find(|kind| !is_known(kind)) {
            return Err(format!("{MODULES} has a {kind:.100} module, which is not supported"));
        }
        let mut dense = [None; DENSE_FOLDERS.len()];
        let num_dense = count_dense(listed)?;
        let converted = DenseConfig::of_converted(config)
            .filter(|modules| modules.len() == num_dense && dense_files == [None; 2]);
        for at in 0..num_dense {
            let file = parse(DENSE_CONFIGS[at], dense_files[at])?;
            dense[at] = Some(match converted {
                Some(modules) => modules[at],
                None => DenseConfig::parse(DENSE_FOLDERS[at], &file)?,
            });
        }
        let has = |kind| listed.iter().any(|module| kind_of(module) == kind);
        let scorer = if has("LogitScore") || !logit_score.is_null() {
            Some(Scorer::of_logit_score(config, &logit_score)?)
        } else if has("Pooling") || !pooling.is_null() {
            // An embedding model may keep the class of the model that it was trained from.
            None
        } else if is_encoder(config) || !modules.is_null() {
            Scorer::of_classifier(config)?
        } else if let Some(class) = classifier_class(config) {
            // Only the modules tell a reranker from a reward model. With a tied head, either
            // would load as a chat model.
            return Err(format!(
                "it is a classifier ({class:.100}), which runs only as a reranker that \
                 sentence-transformers has saved, with {MODULES}"
            ));
        } else {
            None
        };
        if scorer.is_none() && modules.is_null() && pooling.is_null() && !is_encoder(config) {
            return Ok(None);
        }
        let pooling = match (pooling.is_null(), is_encoder(config)) {
            (_, true) if scorer.is_some() => Pooling::First,
            (_, false) if scorer.is_some() => Pooling::Last,
            (false, _) => pooling_in(&pooling)?,
            // Conversions often lose the folder. Only this row of a decoder has seen the text.
            (true, false) => Pooling::Last,
            (true, true) if modules.is_null() || converted.is_some() => Pooling::Mean,
            (true, true) => return Err(format!("{POOLING} is missing")),
        };
        let max_tokens = input["max_seq_length"].as_u64().filter(|limit| *limit > 0);
        Ok(Some(Self {
            pooling,
            max_tokens: max_tokens.and_then(|limit| limit.try_into().ok()),
            lowercase: input["do_lower_case"] == true,
            dense,
            scorer,
        }))
    }
}

/// Dense modules must come straight after the pooling, each in its usual folder.
fn count_dense(modules: &[Value]) -> Result<usize, String> {
    let is_dense = |module: &Value| kind_of(module) == "Dense";
    let after_pooling = modules.iter().skip_while(|module| kind_of(module) != "Pooling").skip(1);
    let in_place = after_pooling
        .zip(DENSE_FOLDERS)
        .take_while(|(module, folder)| is_dense(module) && module["path"] == *folder)
        .count();
    if in_place < modules.iter().filter(|module| is_dense(module)).count() {
        return Err(format!(
            "{MODULES} has a Dense module that is not supported; only {} are, straight after the \
             pooling",
            DENSE_FOLDERS.join(" and ")
        ));
    }
    Ok(in_place)
}

/// The last part of the name of a module's class.
fn kind_of(module: &Value) -> &str {
    module["type"].as_str().and_then(|path| path.rsplit('.').next()).unwrap_or("nameless")
}

fn pooling_in(file: &Value) -> Result<Pooling, String> {
    let named = &file["pooling_mode"];
    let is_chosen = |name: &str, flag: &str| match named {
        Value::Null => file[flag] == true,
        Value::Array(names) => names.iter().any(|one| one == name),
        one => one == name,
    };
    let mut chosen = POOLINGS.iter().filter(|(name, flag, _)| is_chosen(name, flag));
    match (chosen.next(), chosen.next()) {
        (Some((.., pooling)), None) => Ok(*pooling),
        (None, _) => Err(format!("{POOLING} names no known kind of pooling")),
        _ => Err(format!("{POOLING} joins several kinds of pooling, which is not supported")),
    }
}
