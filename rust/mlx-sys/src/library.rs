//! Opens the two shared libraries and resolves symbols in them.

use std::env::consts::DLL_EXTENSION;
use std::error::Error;
use std::ffi::{CStr, c_void};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

/// Those of [`Location::libraries`]. None is ever unloaded, because MLX's threads outlive any caller.
static LIBRARIES: OnceLock<Vec<Library>> = OnceLock::new();

/// Libraries beside `libmlx` that it may name. On macOS it has no search path of its own, and
/// relies on that of MLX's Python module, which we do not load.
const DEPENDENCIES: [&str; 1] = ["libjaccl.dylib"];

#[derive(Clone, Debug)]
pub struct Location {
    /// The wheel's `libmlx`.
    pub mlx: PathBuf,
    /// The `libexo_mlx` that this crate's build script made.
    pub shim: PathBuf,
}

impl Location {
    /// What to open, in order. Each names the ones before it without a folder, and the system
    /// finds those among the libraries that are loaded. The shim is last.
    pub fn libraries(&self) -> Vec<PathBuf> {
        let dependencies = DEPENDENCIES.iter().map(|name| self.mlx.with_file_name(name));
        let mut libraries: Vec<_> = dependencies.filter(|path| path.exists()).collect();
        libraries.extend([self.mlx.clone(), self.shim.clone()]);
        libraries
    }

    /// For Cargo's tests and examples: the checkout's `.venv` and the build folder.
    pub fn in_checkout() -> Option<Self> {
        let versions =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../.venv/lib").read_dir().ok()?;
        let mlx = versions
            .flatten()
            .map(|python| {
                python.path().join("site-packages/mlx/lib/libmlx").with_extension(DLL_EXTENSION)
            })
            .find(|library| library.exists())?;
        Some(Self { mlx, shim: env!("EXO_BUILT_SHIM").into() })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("cannot load {}: {reason}", path.display())]
pub struct LoadError {
    path: PathBuf,
    reason: String,
}

/// Loads MLX for the life of the process. Calls after the first success do nothing.
pub fn load(location: &Location) -> Result<(), LoadError> {
    if LIBRARIES.get().is_none() {
        let libraries =
            location.libraries().iter().map(|path| open(path)).collect::<Result<_, _>>()?;
        LIBRARIES.get_or_init(|| libraries);
    }
    Ok(())
}

fn open(path: &Path) -> Result<Library, LoadError> {
    // SAFETY: these libraries' initialisers only construct their own C++ statics.
    unsafe { Library::new(path) }.map_err(|error| LoadError {
        path: path.to_owned(),
        reason: error.source().map_or_else(|| error.to_string(), ToString::to_string),
    })
}

pub(crate) struct Symbol {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub(crate) const fn new(name: &'static CStr) -> Self {
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    #[inline]
    pub(crate) fn address(&self) -> *mut c_void {
        let address = self.address.load(Ordering::Acquire);
        if address.is_null() { self.resolve() } else { address }
    }

    #[cold]
    fn resolve(&self) -> *mut c_void {
        let shim = LIBRARIES.get().and_then(|libraries| libraries.last());
        let shim = shim.expect("mlx_sys::load comes before any use of MLX");
        // SAFETY: the symbol is read as a bare address; the caller gives it its type.
        let found = unsafe { shim.get::<*mut c_void>(self.name) };
        let address =
            *found.unwrap_or_else(|error| panic!("the shim lacks {:?}: {error}", self.name));
        self.address.store(address, Ordering::Release);
        address
    }
}
