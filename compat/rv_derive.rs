// SPDX-License-Identifier: GPL-2.0

//! `#[derive(IntoBytes)]` for the structures that bindgen writes.

use proc_macro::{Delimiter, TokenStream, TokenTree};

fn is_punctuation(token: &TokenTree, mark: char) -> bool {
    matches!(token, TokenTree::Punct(found) if found.as_char() == mark)
}

/// Implements the trait, and has the compiler prove that the fields have it and fill the structure.
#[proc_macro_derive(IntoBytes)]
pub fn derive_into_bytes(item: TokenStream) -> TokenStream {
    let tokens = Vec::from_iter(item);
    let (name, fields) = match tokens.as_slice() {
        [.., keyword, name, TokenTree::Group(body)]
            if keyword.to_string() == "struct" && body.delimiter() == Delimiter::Brace =>
        {
            (name, Vec::from_iter(body.stream()))
        }
        _ => panic!("only for a structure with named fields and no generics"),
    };
    let mut sum = String::from("0");
    for field in fields.split(|token| is_punctuation(token, ',')) {
        if let Some(colon) = field.iter().position(|token| is_punctuation(token, ':')) {
            let field_type = TokenStream::from_iter(field[colon + 1..].iter().cloned());
            sum += &format!(" + size::<{field_type}>()");
        }
    }
    let code = format!(
        "const _: () = {{
            use ::core::mem::size_of;
            use ::kernel::prelude::IntoBytes;
            const fn size<T: IntoBytes>() -> usize {{ size_of::<T>() }}
            ::core::assert!(size_of::<{name}>() == {sum}, \"{name} has padding\");
            unsafe impl IntoBytes for {name} {{}}
        }};"
    );
    code.parse().expect("it is made of whole tokens")
}
