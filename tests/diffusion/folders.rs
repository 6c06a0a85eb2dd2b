//! The folders and records of `folders.py`, for any crate's tests, which include this by its path.

#![allow(dead_code, reason = "each crate needs a part")]

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use exo_checkpoint::{HeaderEntry, read_header, read_json};
use exo_types::generation::{ImagePrompt, ImageSize};

/// Every tiny pipeline, with each case that it has a record of.
pub const CASES: [(&str, &str); 18] = [
    ("flux-schnell", "generate"),
    ("flux-dev", "generate"),
    ("flux-kontext", "edit"),
    ("qwen-image", "generate"),
    ("qwen-edit-2509", "edit"),
    ("qwen-edit-2511", "edit"),
    ("qwen-edit", "edit"),
    ("z-image-turbo", "generate"),
    ("z-image", "generate"),
    ("klein", "generate"),
    ("klein", "edit"),
    ("klein-base", "generate"),
    ("flux-schnell-4bit", "generate"),
    ("flux-kontext-8bit", "edit"),
    ("qwen-image-4bit", "generate"),
    ("qwen-edit-2509-8bit", "edit"),
    ("z-image-turbo-4bit", "generate"),
    ("klein-8bit", "generate"),
];

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// Shared by all tests, and so read only. Its floats are stored as float32.
pub fn folder(name: &str) -> PathBuf {
    folder_as(name, "F32")
}

/// `dtype` is `F32`, `BF16` or `F16`.
pub fn folder_as(name: &str, dtype: &str) -> PathBuf {
    static KNOWN: Mutex<BTreeMap<String, PathBuf>> = Mutex::new(BTreeMap::new());
    let write = || {
        let output = Command::new(repository().join(".venv/bin/python"))
            .args(["-m", "diffusion.folders", name, dtype])
            .env("PYTHONPATH", repository().join("tests"))
            .output()
            .expect("Python is installed in .venv");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        PathBuf::from(String::from_utf8(output.stdout).unwrap().trim_end())
    };
    KNOWN.lock().unwrap().entry(format!("{name}.{dtype}")).or_insert_with(write).clone()
}

/// A case's request and seed. Its `images` only stand for `input.K` in the record, which are also
/// `input.K.png` beside the folder.
pub fn request(name: &str, case: &str) -> (ImagePrompt, u64) {
    let case = read_json(folder(name).with_file_name(format!("{case}.json"))).unwrap();
    let number = |key: &str| case[key].as_u64().unwrap() as u32;
    let prompt = ImagePrompt {
        negative_prompt: case["negative_prompt"].as_str().map(Into::into),
        images: vec!["data:,".into(); number("inputs") as usize],
        size: Some(ImageSize::new(number("width"), number("height"))),
        num_inference_steps: Some(number("steps")),
        guidance: case["guidance"].as_f64().map(|guidance| guidance as f32),
        ..ImagePrompt::new(case["prompt"].as_str().unwrap())
    };
    (prompt, number("seed").into())
}

/// Arrays by name; `reference.run` lists those of a case.
pub struct Record {
    entries: Vec<HeaderEntry>,
    file: Vec<u8>,
}

impl Record {
    pub fn open(name: &str, record: &str) -> Self {
        Self::beside(&folder(name), record)
    }

    pub fn beside(folder: &Path, record: &str) -> Self {
        let path = folder.with_file_name(format!("{record}.safetensors"));
        Self { entries: read_header(&path).unwrap(), file: std::fs::read(path).unwrap() }
    }

    pub fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|entry| entry.name == name)
    }

    pub fn entry(&self, name: &str) -> &HeaderEntry {
        let found = self.entries.iter().find(|entry| entry.name == name);
        found.unwrap_or_else(|| panic!("{name} was not recorded"))
    }

    pub fn shape(&self, name: &str) -> &[usize] {
        &self.entry(name).shape
    }

    /// Of `[height, width, 3]` pixels.
    pub fn size(&self, name: &str) -> ImageSize {
        ImageSize::new(self.shape(name)[1] as u32, self.shape(name)[0] as u32)
    }

    pub fn bytes(&self, name: &str) -> &[u8] {
        let bytes = &self.entry(name).bytes;
        &self.file[bytes.start as usize..bytes.end as usize]
    }

    pub fn ids(&self, name: &str) -> Vec<u32> {
        self.bytes(name).chunks(4).map(|it| u32::from_le_bytes(it.try_into().unwrap())).collect()
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        self.ids(name).into_iter().map(f32::from_bits).collect()
    }
}
