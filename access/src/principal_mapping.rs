//! Kafka's `ssl.principal.mapping.rules`, which turn a certificate's subject into a user name.
//!
//! Rules are separated by commas, and the first that matches decides. `DEFAULT` keeps the subject.
//! `RULE:pattern/replacement/` matches the whole subject, and may end with `L` or `U` for lower or
//! upper case.

use std::str::FromStr;

use regex_lite::{Captures, Regex, RegexBuilder};

const RULES_MAX: usize = 32;
const COMPILED_BYTES_MAX: usize = 256 << 10;
const SYNTAX: &str = "each rule must be DEFAULT or RULE:pattern/replacement/, with L or U after it";

pub struct PrincipalMapping(Vec<Rule>);

enum Rule {
    Default,
    Replace { pattern: Regex, replacement: String, change_case: fn(&str) -> String },
}

impl PrincipalMapping {
    /// `None` if no rule matches, or if the first that does gives an empty name.
    pub fn user(&self, subject: &str) -> Option<String> {
        let user = self.0.iter().find_map(|rule| match rule {
            Rule::Default => Some(subject.to_owned()),
            Rule::Replace { pattern, replacement, change_case } => {
                Some(change_case(&expand(replacement, &pattern.captures(subject)?)))
            }
        });
        user.filter(|user| !user.is_empty())
    }
}

impl FromStr for PrincipalMapping {
    type Err = String;

    fn from_str(text: &str) -> Result<PrincipalMapping, String> {
        let (mut rules, mut rest) = (Vec::new(), text.trim());
        while !rest.is_empty() {
            if rules.len() == RULES_MAX {
                return Err(format!("it may have at most {RULES_MAX} rules"));
            }
            let (rule, after) = parse_rule(rest)?;
            rules.push(rule);
            rest = match after.trim_start() {
                "" => "",
                after => after.strip_prefix(',').ok_or(SYNTAX)?.trim_start(),
            };
        }
        if rules.is_empty() {
            return Err("it needs a rule, or no certificate would be accepted".to_owned());
        }
        Ok(PrincipalMapping(rules))
    }
}

/// Returns the rule at the start of `text`, and what follows it.
fn parse_rule(text: &str) -> Result<(Rule, &str), String> {
    if let Some(rest) = text.strip_prefix("DEFAULT") {
        return Ok((Rule::Default, rest));
    }
    let (pattern, rest) = text.strip_prefix("RULE:").and_then(split_at_slash).ok_or(SYNTAX)?;
    let (replacement, rest) = split_at_slash(rest).ok_or(SYNTAX)?;
    let (change_case, rest): (fn(&str) -> String, _) = match rest.split_at_checked(1) {
        Some(("L", rest)) => (str::to_lowercase, rest),
        Some(("U", rest)) => (str::to_uppercase, rest),
        _ => (str::to_owned, rest),
    };
    // Compiling the pattern alone first shows that it can't close the group that anchors it.
    compile(pattern)?;
    let pattern = compile(&format!(r"\A(?:{pattern})\z"))?;
    if replacement.contains("${") {
        return Err("a replacement must name its groups by number, as in $1".to_owned());
    }
    Ok((Rule::Replace { pattern, replacement: replacement.to_owned(), change_case }, rest))
}

fn compile(pattern: &str) -> Result<Regex, String> {
    let compiled = RegexBuilder::new(pattern).size_limit(COMPILED_BYTES_MAX).build();
    compiled.map_err(|error| format!("the pattern {pattern:.100} can't be used: {error}"))
}

/// Splits at the first slash that no backslash escapes.
fn split_at_slash(text: &str) -> Option<(&str, &str)> {
    let mut letters = text.char_indices();
    loop {
        match letters.next()? {
            (_, '\\') => _ = letters.next(),
            (index, '/') => return Some((&text[..index], &text[index + 1..])),
            _ => {}
        }
    }
}

/// Expands a replacement as Java does: `$` takes as many digits as still name a group, and a
/// backslash escapes the next character.
fn expand(replacement: &str, captures: &Captures) -> String {
    let (mut expanded, mut letters) = (String::new(), replacement.chars().peekable());
    while let Some(letter) = letters.next() {
        let mut group = None;
        while letter == '$'
            && let Some(digit) = letters.peek().and_then(|next| next.to_digit(10))
            && let longer = group.unwrap_or(0) * 10 + digit as usize
            && longer < captures.len()
        {
            group = Some(longer);
            letters.next();
        }
        match (group, letter) {
            (Some(group), _) => expanded += captures.get(group).map_or("", |it| it.as_str()),
            (None, '\\') => expanded.extend(letters.next()),
            (None, _) => expanded.push(letter),
        }
    }
    expanded
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_matches_the_whole_subject_decides() {
        let rules = r"RULE:^CN=(.*?),OU=apps.*$/$1/L , RULE:CN=(\w+),O=a\/b/$1x@$12\/\$1$7/U,
                      RULE:CN=nobody()/$1/,RULE:CN=short/matched/";
        let mapping: PrincipalMapping = rules.parse().unwrap();
        for (subject, user) in [
            ("CN=Shop,OU=apps,O=x", Some("shop")),
            ("CN=ann,O=a/b", Some("ANNX@ANN2/$1$7")),
            ("CN=nobody", None),
            ("CN=short", Some("matched")),
            ("CN=shorter", None),
            ("CN=short\n", None),
        ] {
            assert_eq!(mapping.user(subject).as_deref(), user, "{subject}");
        }
        let with_default: PrincipalMapping = format!("{rules},DEFAULT").parse().unwrap();
        assert_eq!(with_default.user("CN=shorter").unwrap(), "CN=shorter");
    }

    #[test]
    fn a_bad_rule_is_told_why() {
        for (rules, cause) in [
            ("", "needs a rule"),
            ("default", "each rule must be"),
            ("DEFAULTS", "each rule must be"),
            ("RULE:CN=(.*)/$1", "each rule must be"),
            ("RULE:CN=(.*)/$1/é", "each rule must be"),
            ("RULE:CN=(?<n>.*)/${n}/", "by number"),
            ("RULE:a)|(b/x/", "can't be used"),
            ("RULE:(a{999}){999}/x/", "can't be used"),
            (&"DEFAULT,".repeat(33), "at most 32"),
        ] {
            let message = rules.parse::<PrincipalMapping>().err().unwrap();
            assert!(message.contains(cause), "{rules}: {message}");
        }
    }
}
