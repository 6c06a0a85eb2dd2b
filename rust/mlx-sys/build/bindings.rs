//! Runs bindgen, then turns each `extern` declaration into a function that looks its symbol up.

use std::ffi::CString;
use std::path::Path;
use std::{env, fs};

use quote::{ToTokens, quote};
use syn::{FnArg, ForeignItem, ForeignItemFn, Item, LitCStr, parse_quote};

use crate::Result;
use crate::sources::Sources;

/// What the API includes. Each is replaced by an empty file, and `standard.h` has their types.
const STANDARD_HEADERS: [&str; 7] =
    ["complex.h", "float.h", "stdbool.h", "stddef.h", "stdint.h", "stdio.h", "stdlib.h"];

pub fn generate(sources: &Sources, out: &Path) -> Result<String> {
    if env::var_os("LIBCLANG_PATH").is_none() {
        // SAFETY: the build script has one thread.
        unsafe { env::set_var("LIBCLANG_PATH", &sources.libclang) };
    }
    let empty_headers = out.join("include");
    fs::create_dir_all(&empty_headers)?;
    for name in STANDARD_HEADERS {
        fs::write(empty_headers.join(name), "")?;
    }
    let mut header = String::from(include_str!("standard.h"));
    for file in sources.mlx_c_files("h")? {
        header += &format!("#include \"{}\"\n", file.display());
    }
    header += "#include \"exo.h\"\n";
    let declarations = bindgen::Builder::default()
        .header_contents("all.h", &header)
        .detect_include_paths(false)
        .clang_args(["-nostdinc", "-Icpp"])
        .clang_args(
            [&empty_headers, &sources.mlx_c].map(|folder| format!("-I{}", folder.display())),
        )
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
            if let ForeignItem::Fn(mut function) = declaration
                && function.sig.variadic.is_none()
            {
                suit_mlx_rs(&mut function);
                code += &lazy_function(&function)?;
            }
        }
    }
    Ok(code)
}

/// mlx-rs passes `mlx_pad` its mode as `*const i8`, and on Arm Linux a `c_char` is a `u8`.
fn suit_mlx_rs(function: &mut ForeignItemFn) {
    if function.sig.ident != "mlx_pad" {
        return;
    }
    for input in &mut function.sig.inputs {
        if let FnArg::Typed(argument) = input
            && argument.pat.to_token_stream().to_string() == "mode"
        {
            *argument.ty = parse_quote!(*const i8);
        }
    }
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
