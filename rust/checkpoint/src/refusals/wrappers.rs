//! A config with a `text_config` wraps a language model. A wrapper may change that model's
//! arithmetic, as Bonsai's does by rotating every input, so only known ones are let through.

use serde_json::Value;

use crate::architectures::ARCHITECTURES;
use crate::keys::Result;

/// Besides the architectures' own types. Each only adds images or sounds to the prompt.
const WRAPPERS: &[&str] = &[
    "audioflamingo3",
    "cosmos3_omni",
    "deepseek_vl",
    "deepseek_vl_hybrid",
    "fast_vlm",
    "gemma4_unified",
    "got_ocr2",
    "idefics2",
    "idefics3",
    "internvl",
    "janus",
    "kimi_vl",
    "lfm2-vl",
    "lfm2_vl",
    "lighton_ocr",
    "llava",
    "llava_next",
    "llava_next_video",
    "llava_onevision",
    "llava_onevision1_5",
    "minicpm_ocr",
    "minicpmv4_6",
    "minicpmv4_7",
    "musicflamingo",
    "nemotron_h_omni",
    "ovis2",
    "ovis2_5",
    "perception_lm",
    "pixtral",
    "pp_chart2table",
    "qianfan_ocr",
    "qwen2_audio",
    "smolvlm",
    "step3p7",
    "video_llama_3",
    "video_llava",
    "vipllava",
    "voxtral",
];

/// `inner` is the architecture of the `text_config`.
pub(crate) fn check_wrapper(config: &Value, inner: &str) -> Result<()> {
    let outer = config["outer_model_type"].as_str().unwrap_or_default();
    let name = outer.strip_suffix("_text").unwrap_or(outer);
    if name.is_empty() || ARCHITECTURES.contains(&name) || WRAPPERS.contains(&name) {
        return Ok(());
    }
    let shortened = format!("{outer:.100}");
    Err(format!(
        "model_type {shortened:?} is not supported; its text_config is a {inner}, but it may \
         compute differently"
    ))
}
