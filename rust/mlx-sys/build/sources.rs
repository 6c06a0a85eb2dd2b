//! Finds what the build needs: the MLX wheel, libclang, and the sources of MLX's C API.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::Result;

const MLX_VERSION: &str = "0.32.2";

/// Prints the folder of MLX, its version and the folder of libclang. It asks the package
/// metadata, because any stray folder named `mlx` would satisfy an import.
const LOCATE: &str = "
from importlib.metadata import distribution, distributions
names = ('mlx-cpu', 'mlx-metal', 'mlx-cuda-12', 'mlx-cuda-13')
mlx = next(found for name in names for found in distributions(name=name))
print(mlx.locate_file('mlx'), mlx.version, distribution('libclang').locate_file('clang/native'), sep='\\n')
";

pub struct Sources {
    /// The wheel's `mlx` folder, which holds `include` and `lib`.
    pub mlx: PathBuf,
    pub libclang: PathBuf,
    /// The root of mlx-c, inside the published `mlx-sys`.
    pub mlx_c: PathBuf,
}

impl Sources {
    pub fn find() -> Result<Self> {
        let (mlx, libclang) = find_wheels()?;
        Ok(Self { mlx, libclang, mlx_c: fetch_mlx_c()? })
    }

    pub fn mlx_c_files(&self, extension: &str) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for entry in fs::read_dir(self.mlx_c.join("mlx/c"))? {
            let path = entry?.path();
            if path.extension().is_some_and(|found| found == extension) {
                files.push(path);
            }
        }
        files.sort();
        Ok(files)
    }
}

/// A build by uv or pip has its own environment first on `PATH`.
fn find_wheels() -> Result<(PathBuf, PathBuf)> {
    let found = output_of(Command::new("python3").args(["-c", LOCATE])).unwrap_or_default();
    if let [mlx, MLX_VERSION, libclang] = found.lines().collect::<Vec<_>>()[..] {
        return Ok((mlx.into(), libclang.into()));
    }
    Err(format!(
        "the python3 on PATH lacks MLX {MLX_VERSION} or libclang; run `. .ci/environment` first"
    )
    .into())
}

/// The lock file pins the crate's checksum, and lets Cargo work offline once it has the crate.
fn fetch_mlx_c() -> Result<PathBuf> {
    let mut cargo = Command::new(env::var("CARGO")?);
    cargo.args(["metadata", "--format-version=1", "--locked", "--manifest-path=mlx-c/Cargo.toml"]);
    cargo.args(["--filter-platform", &env::var("HOST")?]);
    let metadata: Value = serde_json::from_str(&output_of(&mut cargo)?)?;
    let packages = metadata["packages"].as_array().into_iter().flatten();
    let published = packages
        .filter(|package| package["name"] == "mlx-sys")
        .find_map(|package| package["manifest_path"].as_str())
        .ok_or("cargo metadata does not list the published mlx-sys")?;
    Ok(Path::new(published).with_file_name("src/mlx-c"))
}

pub fn output_of(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    let output = command.output().map_err(|error| format!("cannot run {program}: {error}"))?;
    if !output.status.success() {
        return Err(format!("{program} failed: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}
