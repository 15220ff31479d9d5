//! "Did you mean" for mistyped names.

use super::{quoted, shown};

/// The known name that is most like `typed`, if any is close. The first wins a tie.
pub fn nearest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    // Edit distance is quadratic, so a long text is cut first.
    let typed = typed.chars().take(80).collect::<String>().to_lowercase();
    let mut best = None;
    let mut best_similarity = 0.5;
    for name in known {
        let mut similarity = strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
        let one_contains_the_other = name.contains(&typed) || typed.contains(name);
        if one_contains_the_other && name.len().min(typed.len()) > 3 {
            similarity = similarity.max(0.6);
        }
        if similarity > best_similarity {
            best = Some(name);
            best_similarity = similarity;
        }
    }
    best
}

/// A fix for a mistyped name: it offers the [`nearest`] known name, and lists them all.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<&str> = known.into_iter().collect();
    let all = known.iter().map(|name| shown(name)).collect::<Vec<_>>().join(", ");
    match nearest(typed, known.iter().copied()) {
        Some(name) => format!("did you mean {}? (known: {all})", quoted(name)),
        None if known.is_empty() => "there are none".to_owned(),
        None => format!("use one of: {all}"),
    }
}
