//! Times the catalogue, the profile and the download of a model, with the environment's settings.
//!
//!     EXO_HOME=/tmp/exo cargo run --release -p exo-hub --example fetch -- smollm2-135m

use std::time::Instant;

use exo_hub::{Dirs, Hub, HubConfig, Need};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let name = std::env::args().nth(1).ok_or("name a model")?;
    let hub = Hub::new(HubConfig::from_env(&Dirs::from_env().data, false));

    let start = Instant::now();
    println!("catalogue: {} cards in {:.1?}", hub.cards(&[]).len(), start.elapsed());

    let start = Instant::now();
    let model = hub.card(&name, &[]).await?.model_id;
    println!(
        "profile: {} layers in {:.1?}",
        hub.profile(&model).await?.layers.len(),
        start.elapsed()
    );

    let start = Instant::now();
    let dir = hub.download(&model, &Need::All).await?;
    let bytes = hub.folders().holding(&model).map_or(0, |holding| holding.total);
    println!("download: {} MB in {:.1?}, in {}", bytes / 1_000_000, start.elapsed(), dir.display());
    Ok(())
}
