//! Compiles MLX's C API and our own additions into one shared library, linked to the `libmlx`
//! of an official wheel, and generates bindings that find their symbols on first use.

mod bindings;
mod sources;

use std::env;
use std::error::Error;
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use sources::Sources;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// For a cross-build: the `mlx` folder of the target's wheel, which holds `include` and `lib`.
const TARGET_MLX: &str = "EXO_TARGET_MLX";

fn main() {
    // The Python environment is left out on purpose. An isolated build has a new one each
    // time, and MLX's version is pinned, so its headers are always the same.
    println!("cargo::rerun-if-changed=cpp");
    println!("cargo::rerun-if-env-changed={TARGET_MLX}");
    if let Err(error) = build() {
        println!("cargo::error={}", error.to_string().replace('\n', " "));
    }
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let sources = Sources::find()?;
    fs::write(out.join("bindings.rs"), bindings::generate(&sources, &out)?)?;
    let library = out.join(if is_macos() { "libexo_mlx.dylib" } else { "libexo_mlx.so" });
    println!("cargo::rustc-env=EXO_BUILT_SHIM={}", library.display());
    match env::var_os(TARGET_MLX) {
        Some(mlx) => compile(&Sources { mlx: mlx.into(), ..sources }, &out, &library),
        None if env::var("TARGET")? == env::var("HOST")? => compile(&sources, &out, &library),
        // Type-checking for another system needs the bindings alone.
        None => Ok(()),
    }
}

fn is_macos() -> bool {
    env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos")
}

/// One translation unit, because most of the time goes into MLX's headers.
fn compile(sources: &Sources, out: &Path, library: &Path) -> Result<()> {
    let mut unit = String::from("#include \"prelude.h\"\n");
    for file in sources.mlx_c_files("cpp")? {
        writeln!(unit, "#include \"{}\"", file.display())?;
    }
    unit.push_str("#include \"exo.cpp\"\n");
    let unit_path = out.join("unit.cpp");
    fs::write(&unit_path, unit)?;

    let mut command =
        cc::Build::new().cpp(true).debug(false).opt_level(1).try_get_compiler()?.to_command();
    command.args(["-std=c++20", "-shared", "-fPIC", "-w", "-Icpp"]);
    command.arg("-I").arg(&sources.mlx_c).arg("-I").arg(sources.mlx.join("include"));
    command.arg(&unit_path).arg("-o").arg(library);
    command.arg("-L").arg(sources.mlx.join("lib")).arg("-lmlx");
    if is_macos() {
        command.args(["-mmacosx-version-min=14.0", "-Wl,-install_name,@rpath/libexo_mlx.dylib"]);
    }
    sources::output_of(&mut command).map(drop)
}
