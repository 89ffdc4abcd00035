// SPDX-License-Identifier: GPL-2.0

//! Names for functions that stay the same from one build to the next.

/// `Type::method` or `function` for a mangled symbol, or nothing for a closure.
pub fn of_symbol(symbol: &str) -> Option<String> {
    shorten(&format!("{:#}", rustc_demangle::demangle(symbol)))
}

fn shorten(path: &str) -> Option<String> {
    let last = |path: &str| Some(path.rsplit("::").find(|part| !part.is_empty())?.to_owned());
    let name = match path.strip_prefix('<') {
        None => last(&without_generics(path))?,
        Some(qualified) => {
            let qualified = without_generics(qualified);
            let (owner, method) = qualified.split_once('>')?;
            format!("{}::{}", last(owner.split(" as ").next()?)?, last(method)?)
        }
    };
    (!name.contains("{closure")).then_some(name)
}

/// Removes each `<…>`, and keeps a `>` that closes nothing.
fn without_generics(path: &str) -> String {
    let mut depth = 0;
    let mut path = path.replace("->", "");
    path.retain(|character| {
        let outside = depth == 0 && character != '<';
        match character {
            '<' => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ => {}
        }
        outside
    });
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modules_traits_and_generics_are_left_out() {
        for (path, name) in [
            ("rv::rv_clock::now", "now"),
            ("rv::a::wait::<rv::b::run::{closure#0}>", "wait"),
            ("<rv::a::Table<rv::b::Mr>>::get::<u8>", "Table::get"),
            ("<rv::a::Qp<_> as core::ops::Drop>::drop", "Qp::drop"),
            (
                "<rv::a::Call<fn() -> u8> as b::From<u8>>::from",
                "Call::from",
            ),
        ] {
            assert_eq!(shorten(path).as_deref(), Some(name));
        }
        assert_eq!(of_symbol("_RNvNtCs1_2rv8rv_clock3now").unwrap(), "now");
    }

    #[test]
    fn closures_have_no_name() {
        assert_eq!(shorten("rv::a::run::{closure#0}"), None);
        assert_eq!(shorten("<rv::a::Job>::run::<u8>::{closure#1}"), None);
    }
}
