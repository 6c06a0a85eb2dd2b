//! Image models' prompts, against the ids that diffusers gave its text encoders.

#[path = "../../../../tests/diffusion/folders.rs"]
mod folders;

use std::fs;
use std::path::{Path, PathBuf};

use exo_checkpoint::diffusion::{FAMILIES, Grid, PromptFormat, TokenizedPrompt};
use exo_text::TextError;
use exo_text::diffusion::PromptTokenizer;
use exo_types::generation::ErrorKind;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokenizers::Tokenizer;

use self::folders::Record;
use crate::fixtures::{allow_sandbox, seeded};

const FLUX: &str = "FLUX.1 dev";
const EDIT: &str = "Qwen-Image-Edit Plus";
const KLEIN: &str = "FLUX.2 klein";
/// As in `record_prompts.py`.
const GRID: Grid = Grid { rows: 2, columns: 3 };

fn vocabulary(name: &str) -> PathBuf {
    folders::repository().join("tests/diffusion/vocabularies").join(name)
}

/// A pipeline's folder with only these tokenizers.
fn folder(vocabularies: &[&str]) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (name, subfolder) in vocabularies.iter().zip(["tokenizer", "tokenizer_2"]) {
        let target = dir.path().join(subfolder);
        fs::create_dir(&target).unwrap();
        for file in fs::read_dir(vocabulary(name)).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), target.join(file.file_name())).unwrap();
        }
    }
    dir
}

fn format(family: &str) -> PromptFormat {
    FAMILIES.iter().find(|it| it.name == family).unwrap().prompt
}

fn load(dir: &TempDir, family: &str) -> Result<PromptTokenizer, TextError> {
    allow_sandbox();
    PromptTokenizer::load(dir.path(), format(family))
}

fn edit_json(path: &Path, change: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    change(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

fn assert_recorded(found: &TokenizedPrompt, record: &Record, prefix: &str, what: &str) {
    let ids = |name: &str| record.ids(&format!("{prefix}{name}"));
    assert_eq!(found.ids, ids("ids"), "{what}");
    assert_eq!(found.unpadded, ids("unpadded")[0] as usize, "{what}");
    let has_clip = record.has(&format!("{prefix}pooled_ids"));
    assert_eq!(found.pooled_ids, if has_clip { ids("pooled_ids") } else { vec![] }, "{what}");
}

fn assert_all_prompts(dir: &TempDir, family: &str, tiny: &str) {
    let (tokenizer, record) = (load(dir, family).unwrap(), Record::open(tiny, "prompts"));
    let prefixes = (0..).map(|index| format!("{index}."));
    let prefixes: Vec<_> = prefixes.take_while(|it| record.has(&format!("{it}ids"))).collect();
    assert!(prefixes.len() > 10);
    for prefix in prefixes {
        let prompt = str::from_utf8(record.bytes(&format!("{prefix}prompt"))).unwrap();
        let found = tokenizer.tokenize(prompt, &[GRID]).unwrap();
        assert_recorded(&found, &record, &prefix, &format!("{family}: {prompt:.80?}"));
    }
}

#[test]
fn awkward_prompts_have_diffusers_ids_from_either_form_of_tokenizer() {
    for clip in ["clip", "clip-saved"] {
        assert_all_prompts(&folder(&[clip, "t5"]), FLUX, "flux-dev");
    }
    for dir in [folder(&["qwen2"]), folder(&["qwen2-saved"])] {
        assert_all_prompts(&dir, "Qwen-Image", "qwen-image");
        assert_all_prompts(&dir, EDIT, "qwen-edit-2509");
        assert_all_prompts(&dir, "Qwen-Image-Edit", "qwen-edit");
    }
    assert_all_prompts(&folder(&["qwen3"]), "Z-Image Turbo", "z-image-turbo");
    assert_all_prompts(&folder(&["qwen3"]), KLEIN, "klein");
}

#[test]
fn two_pictures_are_numbered_and_schnell_has_fewer_tokens() {
    let grids = [Grid { rows: 3, columns: 5 }, Grid { rows: 5, columns: 3 }];
    let cases: [(_, &[_], _, _); 2] = [
        (EDIT, &["qwen2"], "qwen-edit-2509", "edit"),
        ("FLUX.1 schnell", &["clip", "t5"], "flux-schnell", "generate"),
    ];
    for (family, vocabularies, tiny, case) in cases {
        let tokenizer = load(&folder(vocabularies), family).unwrap();
        let found = tokenizer.tokenize(&folders::request(tiny, case).0.prompt, &grids).unwrap();
        let record = Record::open(tiny, case);
        assert_recorded(&found, &record, "", family);
        assert_eq!(found.ids.len() - found.dropped, record.shape("text")[0]);
    }
}

#[test]
fn t5_as_older_versions_saved_it_gives_the_same_ids() {
    let dir = folder(&["clip", "t5"]);
    edit_json(&dir.path().join("tokenizer_2/tokenizer.json"), |file| {
        let merge = json!({"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": "▁"});
        file["normalizer"] = json!({"type": "Sequence", "normalizers": [merge]});
        file["pre_tokenizer"] =
            json!({"type": "Metaspace", "replacement": "▁", "add_prefix_space": true});
    });
    assert_all_prompts(&dir, FLUX, "flux-dev");
}

#[test]
fn a_folder_without_a_chat_template_gets_qwen3s() {
    let dir = folder(&["qwen3"]);
    fs::remove_file(dir.path().join("tokenizer/chat_template.jinja")).unwrap();
    assert_all_prompts(&dir, "Z-Image Turbo", "z-image-turbo");
    assert_all_prompts(&dir, KLEIN, "klein");
}

#[test]
fn a_folders_own_chat_template_is_used() {
    let dir = folder(&["qwen3"]);
    let path = dir.path().join("tokenizer/chat_template.jinja");
    fs::write(&path, "<|im_start|>{{ messages[0].content }}{{ eos_token }}").unwrap();
    let found = load(&dir, "Z-Image").unwrap().tokenize("", &[]).unwrap();
    assert_eq!(found.ids, [487, 488]);
    for (template, cause) in [("nothing", "leaves the prompt out"), ("{% if", "syntax")] {
        fs::write(&path, template).unwrap();
        let error = load(&dir, KLEIN).err().unwrap();
        assert!(error.path == path && error.reason.contains(cause), "{error}");
    }
}

#[test]
fn an_edit_that_is_too_long_is_refused() {
    let tokenizer = load(&folder(&["qwen2"]), EDIT).unwrap();
    let empty = tokenizer.tokenize("", &[GRID]).unwrap();
    // Each digit is a token.
    let room = 4096 - (empty.ids.len() - empty.dropped);
    assert_eq!(tokenizer.tokenize(&"7".repeat(room), &[GRID]).unwrap().ids.len(), 4096 + 64);
    let error = tokenizer.tokenize(&"7".repeat(room + 1), &[GRID]).unwrap_err();
    assert_eq!(error.kind, ErrorKind::ContextLengthExceeded);
    assert!(error.message.contains("4097 tokens > 4096"), "{error}");
}

#[test]
fn another_models_tokenizer_is_refused() {
    let cases: [(&[_], _, _); 2] = [
        (&["clip"], "Qwen-Image", "not Qwen-Image's tokenizer"),
        (&["t5", "t5"], FLUX, "no token <|startoftext|>"),
    ];
    for (vocabularies, family, cause) in cases {
        let error = load(&folder(vocabularies), family).err().unwrap();
        assert!(error.reason.contains(cause), "{error}");
    }
}

#[test]
fn fuzz_an_edits_text_never_stands_for_a_picture() {
    let tokenizer = load(&folder(&["qwen2"]), EDIT).unwrap();
    let mut plain = Tokenizer::from_file(vocabulary("qwen2-saved/tokenizer.json")).unwrap();
    plain.set_encode_special_tokens(true);
    let plain = |text: &str| plain.encode_fast(text, false).unwrap().get_ids().to_vec();
    let empty = tokenizer.tokenize("", &[GRID]).unwrap();
    assert_eq!(empty.image_token, Some(491));
    let (before, after) = empty.ids.split_at(empty.ids.len() - 5);
    let pieces = ["<|image_pad|>", "<|image", "_pad|>", "<|", "the", " ", "\n", "é", "\u{301}"];
    proptest!(seeded(200), |(pieces in prop::collection::vec(select(pieces.to_vec()), 0..8))| {
        let prompt = pieces.concat();
        let found = tokenizer.tokenize(&prompt, &[GRID]).unwrap();
        prop_assert_eq!(found.ids, [before, &plain(&prompt), after].concat());
    });
}
