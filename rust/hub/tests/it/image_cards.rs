//! The bundled cards of image models have the sizes of the published shapes.

use std::collections::HashMap;

use exo_checkpoint::Dtype;
use exo_checkpoint::diffusion::{Listing, Pipeline};
use exo_types::{ModelCard, ModelId};
use serde_json::json;

use crate::fixtures::Machine;
use crate::pipelines::{folder, repository};

/// What follows this line of a card is computed.
const MARK: &str = "; see docs/contributing.md.\n";
const REWRITE: &str = "EXO_TEST_REWRITE_CARDS";

/// By a word of the id, the shapes as diffusers has them, and as mflux saves them. The first match
/// counts.
const SHAPES: [(&str, &str, &str); 7] = [
    ("schnell", "flux-schnell", "flux-schnell-4bit"),
    ("Kontext", "flux-kontext", "flux-kontext-8bit"),
    ("FLUX.1", "flux-dev", "flux-kontext-8bit"),
    ("Edit", "qwen-edit-2509", "qwen-edit-2509-8bit"),
    ("Qwen", "qwen-image", "qwen-image-4bit"),
    ("Z-Image", "z-image-turbo", "z-image-turbo-4bit"),
    ("klein", "klein", "klein-8bit"),
];

/// Gives every quantised matrix these bits, as the mflux that saved the cards' repositories did.
fn set_bits(listing: &mut Listing, bits: usize) {
    const GROUP: usize = 64;
    let tensors = listing.headers.values().flatten();
    let groups: HashMap<String, usize> = tensors
        .filter_map(|it| {
            Some((format!("{}.weight", it.name.strip_suffix(".scales")?), it.shape[1]))
        })
        .collect();
    for tensor in listing.headers.values_mut().flatten().filter(|it| it.dtype == Dtype::U32) {
        tensor.shape[1] = groups[&tensor.name] * GROUP * bits / 32;
        tensor.bytes = 0..4 * (tensor.shape[0] * tensor.shape[1]) as u64;
    }
}

fn published(model: &ModelId) -> ModelCard {
    let id = model.as_str();
    let (_, plain, saved) = *SHAPES.iter().find(|it| id.contains(it.0)).unwrap();
    let bits = [4, 8].into_iter().find(|bits| id.ends_with(&format!("-{bits}bit")));
    let name = if bits.is_some() { saved } else { plain };
    let mut listing = Listing::of_folder(&folder(&format!("published-{name}"))).unwrap();
    listing.name = model.folder_name();
    if let Some(bits) = bits {
        set_bits(&mut listing, bits);
    } else if id == "Tongyi-MAI/Z-Image-Turbo" {
        let files = listing.headers.iter_mut().filter(|(file, _)| file.starts_with("transformer/"));
        for tensor in files.flat_map(|(_, tensors)| tensors) {
            let length = tensor.bytes.end - tensor.bytes.start;
            (tensor.dtype, tensor.bytes) = (Dtype::F32, 0..2 * length);
        }
    }
    Pipeline::describe(&listing).unwrap().card(model.clone())
}

fn figures(card: &ModelCard) -> String {
    let profile = card.profile.as_ref().unwrap();
    let mut lines = vec![
        format!("tasks = {:?}", card.tasks.iter().map(|it| format!("{it:?}")).collect::<Vec<_>>()),
        format!("uses_cfg = {}", card.uses_cfg),
        format!("n_layers = {}", card.n_layers),
        format!("hidden_size = {}", card.hidden_size),
        format!("storage_size.in_bytes = {}", card.storage_size.in_bytes),
        "components = [".into(),
    ];
    for part in card.components.iter().flatten() {
        let layers = part.n_layers.map(|count| format!(", n_layers = {count}")).unwrap_or_default();
        lines.push(format!(
            "  {{ component_name = {:?}, component_path = {:?}, can_shard = {}{layers}, \
             storage_size.in_bytes = {} }},",
            part.component_name, part.component_path, part.can_shard, part.storage_size.in_bytes
        ));
    }
    lines.push("]\n\n[profile]".into());
    lines.push(format!("embedding_bytes = {}", profile.embedding_bytes));
    lines.push(format!("head_bytes = {}", profile.head_bytes));
    lines.push("layers = [".into());
    for run in profile.layers.chunk_by(|a, b| a == b) {
        let (count, bytes, active) = (run.len(), run[0].bytes, run[0].active_bytes);
        lines.push(format!("  {{ count = {count}, bytes = {bytes}, active_bytes = {active} }},"));
    }
    lines.push("]\n\n[profile.image]".into());
    let image = json!(profile.image);
    lines.extend(image.as_object().unwrap().iter().map(|(key, value)| format!("{key} = {value}")));
    lines.join("\n") + "\n"
}

#[test]
fn image_cards_have_the_published_sizes() {
    let bundled = Machine::offline().hub.cards(&[]);
    let mut count = 0;
    for entry in repository().join("model_cards").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let text = std::fs::read_to_string(&path).unwrap();
        let Some((labels, _)) = text.split_once(MARK) else { continue };
        count += 1;
        let model = ModelId::from_folder_name(path.file_stem().unwrap().to_str().unwrap()).unwrap();
        let expected = published(&model);
        let right = format!("{labels}{MARK}{}", figures(&expected));
        if std::env::var_os(REWRITE).is_some() {
            std::fs::write(path, right).unwrap();
            continue;
        }
        assert_eq!(text, right, "if the costs have changed, run this with {REWRITE}=1");
        let card = bundled.iter().find(|card| card.model_id == model).unwrap();
        assert_eq!(
            (&card.profile, &card.capabilities),
            (&expected.profile, &expected.capabilities)
        );
    }
    let listed = bundled.iter().filter(|card| card.makes_images()).count();
    assert_eq!(count, listed);
}
