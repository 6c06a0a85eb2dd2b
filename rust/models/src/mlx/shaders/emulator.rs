//! Runs a Metal kernel's body as C++, which checks its arithmetic and indexing on any machine.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{self, Command};
use std::sync::atomic::{AtomicUsize, Ordering};

use mlx_rs::Array;
use mlx_sys::Location;
use parking_lot::{Mutex, MutexGuard};

use super::LANES;
use crate::error::Result;
use crate::mlx::ffi;
use crate::mlx::ffi::metal::{Kernel, Launch, Program};

/// Loads MLX. Tests take turns, since one of them counts the process's memory.
pub(crate) fn start() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock();
    ffi::start(&Location::in_checkout().expect("MLX is installed in .venv")).unwrap();
    turn
}

/// Compiles programs for the CPU, with `old` replaced by `new` in their source.
pub(crate) fn emulate(old: &str, new: &str) -> impl Fn(&Program) -> Result<Box<dyn Kernel>> {
    move |Program { body, inputs, outputs, .. }| {
        let (mut source, mut writes) = (include_str!("emulator.h").to_owned(), String::new());
        for name in inputs.iter().map(|name| name.to_string_lossy()) {
            source += &format!("Buffer {name}(true); const int* {name}_shape = {name}.shape;\n");
        }
        for name in outputs.iter().map(|name| name.to_string_lossy()) {
            source += &format!("Buffer {name}(false);\n");
            writes += &format!("{name}.write();");
        }
        source += &format!("void body() {{\n{}}}\n", body.replace(old, new));
        source += &format!("int main() {{ dispatch(body); {writes} }}\n");
        let kernel = Emulated::new();
        fs::write(kernel.folder.join("kernel.cpp"), source).unwrap();
        let arguments = ["-std=c++14", "kernel.cpp", "-o", "kernel"];
        run(Command::new("c++").args(arguments).current_dir(&kernel.folder));
        Ok(Box::new(kernel))
    }
}

fn run(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

struct Emulated {
    folder: PathBuf,
}

impl Emulated {
    fn new() -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = format!("exo-metal-{}-{}", process::id(), MADE.fetch_add(1, Ordering::Relaxed));
        let folder = std::env::temp_dir().join(name);
        fs::create_dir(&folder).unwrap();
        Self { folder }
    }
}

impl Drop for Emulated {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.folder).ok();
    }
}

impl Kernel for Emulated {
    fn launch(&self, launch: &Launch) -> Result<Vec<Array>> {
        assert!(launch.grid[0].is_multiple_of(LANES) && launch.threads.is_multiple_of(LANES));
        let mut numbers = Vec::new();
        for array in launch.inputs {
            numbers.extend([array.dim(0) as f32, array.dim(1) as f32]);
            numbers.extend(ffi::to_floats(array)?);
        }
        let sizes = launch.outputs.iter().flat_map(|(shape, _)| shape).chain(&launch.grid);
        numbers.extend(sizes.map(|&size| size as f32));

        let path = |name| self.folder.join(name);
        fs::write(path("launch"), bytemuck::cast_slice(&numbers)).unwrap();
        let bytes = run(Command::new(path("kernel")).stdin(File::open(path("launch")).unwrap()));
        let mut values = bytes.chunks_exact(4).map(bytemuck::pod_read_unaligned::<f32>);
        let outputs = launch.outputs.iter().map(|&([rows, columns], dtype)| {
            let values: Vec<_> = values.by_ref().take(rows * columns).collect();
            Ok(Array::from_slice(&values, &ffi::dims([rows, columns])).as_dtype(dtype)?)
        });
        outputs.collect()
    }
}
