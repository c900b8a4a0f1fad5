//! The options in `sasl.jaas.config`, such as `a.LoginModule required username="ann" password="x";`

use std::collections::BTreeMap;

/// `None` if the text is not of that form.
pub fn options(text: &str) -> Option<BTreeMap<String, String>> {
    let (_module, rest) = text.trim().split_once(char::is_whitespace)?;
    let mut rest = rest.trim_start().trim_start_matches(char::is_alphabetic).trim_start();
    let mut options = BTreeMap::new();
    while !matches!(rest, "" | ";") {
        let (name, after) = rest.split_once('=')?;
        let (value, after) = value(after.trim_start())?;
        options.insert(name.trim().to_owned(), value);
        rest = after.trim_start();
    }
    Some(options)
}

/// A quoted or a bare word, and what follows it.
fn value(text: &str) -> Option<(String, &str)> {
    let Some(quote) = text.chars().next().filter(|first| ['"', '\''].contains(first)) else {
        let end = text.find(|it: char| it.is_whitespace() || it == ';').unwrap_or(text.len());
        // A word processor's quotes would pass for a part of the word.
        return text
            .starts_with(|it: char| it.is_ascii())
            .then(|| (text[..end].to_owned(), &text[end..]));
    };
    let (mut letters, mut value) = (text[1..].chars(), String::new());
    loop {
        match letters.next()? {
            '\\' => value.push(letters.next()?),
            letter if letter == quote => return Some((value, letters.as_str())),
            letter => value.push(letter),
        }
    }
}

#[test]
fn reads_what_java_does() {
    let password = |text: &str| options(&format!("a.Module  required {text}"))?.remove("password");
    for (text, expected) in [
        (r#"username="a" password="x; y=z";"#, Some("x; y=z")),
        (r#"password = 'it"s' username='a' ;"#, Some("it\"s")),
        (r#"password="a\"b\\c""#, Some("a\"b\\c")),
        ("username=a password=b;", Some("b")),
        ("password=\"open;", None),
        ("password=“curly”;", None),
        (";", None),
    ] {
        assert_eq!(password(text).as_deref(), expected, "{text}");
    }
}
