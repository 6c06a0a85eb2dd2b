//! Runs bindgen, then turns each `extern` declaration into a function that looks its symbol up.

use std::env;
use std::ffi::CString;
use std::process::Command;

use quote::{ToTokens, quote};
use syn::{FnArg, ForeignItem, ForeignItemFn, Item, LitCStr};

use crate::Result;
use crate::sources::{Sources, output_of};

/// Stands in for `half.h`, which has no half types on x86. mlx-rs only reinterprets their bits.
const HALF_TYPES: &str = "
#define MLX_HALF_H
#define HAS_FLOAT16
#define HAS_BFLOAT16
typedef _Float16 float16_t;
typedef unsigned short bfloat16_t;
";

pub fn generate(sources: &Sources) -> Result<String> {
    if env::var_os("LIBCLANG_PATH").is_none() {
        // SAFETY: the build script has one thread.
        unsafe { env::set_var("LIBCLANG_PATH", &sources.libclang) };
    }
    let mut header = String::from(HALF_TYPES);
    for file in sources.mlx_c_files("h")? {
        header += &format!("#include \"{}\"\n", file.display());
    }
    header += "#include \"exo.h\"\n";
    let declarations = bindgen::Builder::default()
        .header_contents("all.h", &header)
        // The API is the same on every 64-bit system, and only the host's headers are at hand.
        .clang_arg(format!("--target={}", env::var("HOST")?))
        .clang_args(["-Icpp".to_owned(), format!("-I{}", sources.mlx_c.display())])
        .clang_args(system_headers()?)
        .allowlist_item("_?mlx_.*|MLX_.*|exo_.*")
        .formatter(bindgen::Formatter::None)
        .generate_comments(false)
        .layout_tests(false)
        .generate()?;

    let mut code = String::new();
    for item in syn::parse_file(&declarations.to_string())?.items {
        let Item::ForeignMod(block) = item else {
            code += &format!("{}\n", item.to_token_stream());
            continue;
        };
        for declaration in block.items {
            if let ForeignItem::Fn(function) = declaration
                && function.sig.variadic.is_none()
            {
                code += &lazy_function(&function)?;
            }
        }
    }
    Ok(code)
}

/// The libclang wheel has no headers of its own, so it borrows the C compiler's.
fn system_headers() -> Result<Vec<String>> {
    let builtin = output_of(Command::new("cc").arg("-print-file-name=include"))?;
    let mut arguments = vec!["-isystem".to_owned(), builtin.trim().to_owned()];
    if env::var("HOST")?.contains("apple") {
        let sdk = output_of(Command::new("xcrun").arg("--show-sdk-path"))?;
        arguments.extend(["-isysroot".to_owned(), sdk.trim().to_owned()]);
    }
    Ok(arguments)
}

fn lazy_function(function: &ForeignItemFn) -> Result<String> {
    let syn::Signature { ident, inputs, output, .. } = &function.sig;
    let symbol = LitCStr::new(&CString::new(ident.to_string())?, ident.span());
    let names = inputs.iter().filter_map(|input| match input {
        FnArg::Typed(argument) => Some(&argument.pat),
        FnArg::Receiver(_) => None,
    });
    let code = quote! {
        #[inline]
        pub unsafe extern "C" fn #ident(#inputs) #output {
            static SYMBOL: crate::library::Symbol = crate::library::Symbol::new(#symbol);
            unsafe {
                let function: unsafe extern "C" fn(#inputs) #output =
                    ::std::mem::transmute(SYMBOL.address());
                function(#(#names),*)
            }
        }
    };
    Ok(format!("{code}\n"))
}
