//! Against placements recorded from exo, where the recordings are present.

use exo_types::json::from_value;
use serde_json::Value;

use super::*;

/// exo refuses these for its order of filters, and for an uneven split of heads.
const ONLY_WE_PLACE: [&str; 2] = ["backend_filtered_after_smallest", "tensor_kv_indivisible"];
/// Two with a rank that overflows its node, and an image model.
const ONLY_EXO_PLACES: [&str; 3] =
    ["jaccl4_tensor", "tensor_ignores_per_node_memory", "cfg_parallel_2"];
/// exo's equal tensor shares overflow a node.
const ONLY_UNEVEN_FITS: &str = "random_7_mesh6";

#[test]
fn places_what_exo_places_soundly() {
    let path = "/../../../shared/exo-contract/vectors/placement.jsonl";
    let text = std::fs::read_to_string(env!("CARGO_MANIFEST_DIR").to_owned() + path);
    for line in text.unwrap_or_default().lines() {
        let vector: Value = serde_json::from_str(line).unwrap();
        let name = vector["name"].as_str().unwrap();
        let state: State = from_value(&vector["state"]).unwrap();
        let command = from_value(&vector["command"]["PlaceInstance"]).unwrap();
        let mut request = Request::new(command, "new".into(), 0);
        request.required_nodes = from_value(&vector["requiredNodes"]).unwrap_or_default();
        let exo: Option<Instance> = from_value(&vector["result"]).unwrap();
        let ours = Placer::new(&state).place(&request);

        let differs = ONLY_WE_PLACE.contains(&name) || ONLY_EXO_PLACES.contains(&name);
        assert_eq!(ours.is_ok(), exo.is_some() != differs, "{name}: {ours:?}");
        let Ok(Placement { instance, .. }) = ours else { continue };
        assert_eq!(Placer::new(&state).validate(instance.clone(), 0).as_ref(), Ok(&instance));
        let Some(exo) = exo else { continue };
        assert_eq!((instance.meta(), instance.sharding()), (exo.meta(), exo.sharding()), "{name}");
        if instance.sharding() == Sharding::Pipeline {
            assert!(instance.nodes().eq(exo.nodes()), "{name}: {}", outcome(&state, &request));
        }
        // exo's own choice of addresses, devices and coordinators is acceptable too.
        let refusal = Placer::new(&state).validate(exo, 0).err().map(|error| error.refusal);
        assert_eq!(refusal, (name == ONLY_UNEVEN_FITS).then_some(Refusal::Memory), "{name}");
    }
}
