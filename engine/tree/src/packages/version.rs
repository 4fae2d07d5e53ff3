//! Compares versions by the rules of each ecosystem.
//!
//! A version is split into a list of [`Piece`]s, and two lists are compared piece by piece. The ecosystems differ in
//! where they split, in how letters rank, and in what stands in for the missing pieces of the shorter list.

use std::cmp::Ordering;

/// One part of a version. Pieces are ordered by rank, then by value.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Piece {
    rank: i32,
    /// A number is stored as its digit count and its digits, without leading zeros, so that it cannot overflow.
    value: (usize, String),
}

impl Piece {
    fn number(rank: i32, digits: &str) -> Self {
        let digits = digits.trim_start_matches('0');
        Self { rank, value: (digits.len(), digits.to_owned()) }
    }

    fn word(rank: i32, word: &str) -> Self {
        Self { rank, value: (0, word.to_owned()) }
    }
}

fn compare(old: &[Piece], new: &[Piece], missing: &Piece) -> Ordering {
    let orders = (0..old.len().max(new.len()))
        .map(|index| old.get(index).unwrap_or(missing).cmp(new.get(index).unwrap_or(missing)));
    orders.fold(Ordering::Equal, Ordering::then)
}

/// Splits `text` into runs of digits, runs of letters and single other characters.
fn runs(text: &str) -> impl Iterator<Item = &str> {
    let joined = |a: &u8, b: &u8| {
        a.is_ascii_digit() && b.is_ascii_digit() || a.is_ascii_alphabetic() && b.is_ascii_alphabetic()
    };
    text.as_bytes().chunk_by(joined).filter_map(|run| str::from_utf8(run).ok())
}

fn is_number(run: &str) -> bool {
    run.starts_with(|c: char| c.is_ascii_digit())
}

/// Compares versions as numbers and words. Numbers have rank 0 and missing pieces count as zero, so `1.0` equals
/// `1.0.0`. `rank` says whether a word sorts before numbers (negative) or after them (positive).
fn by_words(old: &str, new: &str, rank: impl Fn(&str) -> i32) -> Ordering {
    let pieces = |text: &str| {
        let mut pieces: Vec<Piece> = Vec::new();
        for run in
            runs(&text.to_lowercase()).filter(|run| run.starts_with(|c: char| c.is_ascii_alphanumeric()))
        {
            if is_number(run) {
                pieces.push(Piece::number(0, run));
                continue;
            }
            // Drop the zeros just before a word, so that `1.0.0rc1` equals `1.0rc1`.
            while pieces.pop_if(|last| *last == Piece::number(0, "")).is_some() {}
            // Pad with zeros, so that 1.0a and 1.0.post1 sort before 1.0.1.
            pieces.extend(std::iter::repeat_n(Piece::number(0, ""), 8_usize.saturating_sub(pieces.len())));
            pieces.push(Piece::word(rank(run), run));
        }
        pieces
    };
    compare(&pieces(old), &pieces(new), &Piece::number(0, ""))
}

/// Compares versions of the form `[epoch:]version[-release]`, using `part` for each of the three parts.
fn by_parts(old: &str, new: &str, part: fn(&str, &str) -> Ordering) -> Ordering {
    fn split(text: &str) -> [&str; 3] {
        let (epoch, rest) = text.split_once(':').unwrap_or(("0", text));
        let (version, release) = rest.rsplit_once('-').unwrap_or((rest, ""));
        [epoch, version, release]
    }
    split(old).into_iter().zip(split(new)).map(|(a, b)| part(a, b)).fold(Ordering::Equal, Ordering::then)
}

/// A lenient order, for versions that break their ecosystem's rules.
pub(super) fn loose(old: &str, new: &str) -> Ordering {
    by_words(old, new, |word| if matches!(word, "alpha" | "beta" | "pre" | "rc" | "dev") { -1 } else { 1 })
}

/// Debian's order, where text and numbers alternate. In text, `~` sorts before the end of the text, and letters sort
/// before other characters.
pub(super) fn debian(old: &str, new: &str) -> Ordering {
    fn pieces(mut text: &str) -> Vec<Piece> {
        let rank = |byte: u8| match byte {
            b'~' => -1,
            _ if byte.is_ascii_alphabetic() => byte.into(),
            _ => i32::from(byte) + 256,
        };
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let (letters, rest) =
                text.split_at(text.find(|c: char| c.is_ascii_digit()).unwrap_or(text.len()));
            let (digits, rest) =
                rest.split_at(rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len()));
            pieces.extend(
                letters.bytes().map(|byte| Piece::word(rank(byte), "")).chain([Piece::number(0, digits)]),
            );
            text = rest;
        }
        pieces
    }
    let part = |a: &str, b: &str| {
        compare(
            &pieces(if a.is_empty() { "0" } else { a }),
            &pieces(if b.is_empty() { "0" } else { b }),
            &Piece::number(0, ""),
        )
    };
    by_parts(old, new, part)
}

/// rpm's order. From lowest to highest: `~`, the end of the version, `^`, words, numbers.
pub(super) fn rpm(old: &str, new: &str) -> Ordering {
    fn piece(run: &str) -> Option<Piece> {
        match run {
            "~" => Some(Piece::word(-1, "")),
            "^" => Some(Piece::word(1, "")),
            _ if is_number(run) => Some(Piece::number(3, run)),
            _ => run.starts_with(|c: char| c.is_ascii_alphabetic()).then(|| Piece::word(2, run)),
        }
    }
    let part = |a: &str, b: &str| {
        let [a, b] = [a, b].map(|text| runs(text).filter_map(piece).collect::<Vec<_>>());
        compare(&a, &b, &Piece::word(0, ""))
    };
    by_parts(old, new, part)
}

/// pacman's order. Letters directly after a number mark a pre-release, so `1.0rc` is older than `1.0`, while `1.0.a` is
/// newer.
pub(super) fn pacman(old: &str, new: &str) -> Ordering {
    fn pieces(text: &str) -> Vec<Piece> {
        let groups =
            text.split(|c: char| !c.is_ascii_alphanumeric()).flat_map(|group| runs(group).enumerate());
        let piece = |(index, run): (usize, &str)| match (is_number(run), index) {
            (true, _) => Piece::number(2, run),
            (false, 0) => Piece::word(1, run),
            (false, _) => Piece::word(-1, run),
        };
        groups.map(piece).collect()
    }
    by_parts(old, new, |a, b| compare(&pieces(a), &pieces(b), &Piece::word(0, "")))
}

pub(super) fn alpine(old: &str, new: &str) -> Ordering {
    const SUFFIXES: [&str; 10] = ["alpha", "beta", "pre", "rc", "", "cvs", "svn", "git", "hg", "p"];
    let rank =
        |word: &str| SUFFIXES.iter().position(|suffix| *suffix == word).map_or(10, |place| place as i32 - 4);
    let [old, new] = [old, new].map(|text| text.rsplit_once("-r").unwrap_or((text, "0")));
    by_words(old.0, new.0, rank).then_with(|| loose(old.1, new.1))
}

/// RubyGems' order, where any letter marks a pre-release.
pub(super) fn gem(old: &str, new: &str) -> Ordering {
    by_words(old, new, |_| -1)
}

pub(super) fn conda(old: &str, new: &str) -> Ordering {
    let rank = |word: &str| match word {
        "dev" => -2,
        "post" => 1,
        _ => -1,
    };
    let [old, new] = [old, new].map(|text| text.split_once('!').unwrap_or(("0", text)));
    loose(old.0, new.0).then_with(|| by_words(old.1, new.1, rank))
}

/// Homebrew's order, where a suffix such as `_1` counts the rebuilds of one version.
pub(super) fn homebrew(old: &str, new: &str) -> Ordering {
    let [old, new] = [old, new].map(|text| text.rsplit_once('_').unwrap_or((text, "0")));
    loose(old.0, new.0).then_with(|| loose(old.1, new.1))
}

pub(super) fn semantic(old: &str, new: &str) -> Ordering {
    match [old, new].map(|text| semver::Version::parse(text.trim_start_matches('v'))) {
        [Ok(old), Ok(new)] => old.cmp_precedence(&new),
        _ => loose(old, new),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn assert_ascending(order: fn(&str, &str) -> Ordering, versions: &str) {
        let versions: Vec<&str> = versions.split(' ').collect();
        for (i, a) in versions.iter().enumerate() {
            for (j, b) in versions.iter().enumerate() {
                assert_eq!(order(a, b), i.cmp(&j), "{a} and {b}");
            }
        }
    }

    #[test]
    fn each_ecosystem_has_its_own_order() {
        assert_ascending(pacman, "1.0a-1 1.0beta-1 1.0rc-1 1.0-1 1.0-2 1.0.a-1 1.0.1-1 1.10-1 1:0.1-1");
        assert_ascending(
            alpine,
            "1.0_alpha1-r0 1.0_rc2-r0 1.0-r0 1.0-r10 1.0_git2-r0 1.0_p1-r0 1.0a-r0 1.0.1-r0 1.10-r0",
        );
        assert_ascending(gem, "0.9 1.0.a 1.0.0.b1 1.0.b2 1.0.rc1 1.0 1.0.1 1.10");
        assert_ascending(conda, "0.4 1.1dev1 1.1a1 1.1rc1 1.1 1.1.post1 1.1.1 1996.07 1!0.4");
        assert_ascending(homebrew, "1.1.1-rc1 1.1.1 1.1.1_2 1.1.1a 1.1.2 1.10");
        assert_ascending(
            semantic,
            "v0.0.0-20240101-abc 1.0.0-alpha 1.0.0-alpha.2 1.0.0-alpha.10 v1.0.0 1.10.0",
        );
    }

    const TRICKY: [&str; 16] = [
        "1.0-1",
        "1.0-01",
        "1.0~rc1-1",
        "1.0~~-1",
        "1.0a-1",
        "1.0+b-1",
        "1.0.0-1",
        "1.0.a-1",
        "1.10-1",
        "1.9-1",
        "2:0.1-1",
        "1.0-1~bpo",
        "1.0-1.1",
        "1-1",
        "1.0A-1",
        "1.99999999999999999999999-1",
    ];

    #[test]
    fn debian_versions_are_ordered_as_by_dpkg() {
        let versions: Vec<&str> =
            TRICKY.into_iter().chain(["1.0", "1.0-0", "1.0-~1", "1.0-2-3", "1.0.", "1.0+"]).collect();
        for (a, b) in versions.iter().flat_map(|a| versions.iter().map(move |b| (a, b))) {
            let is_less =
                Command::new("dpkg").args(["--compare-versions", a, "lt", b]).status().unwrap().success();
            assert_eq!(debian(a, b).is_lt(), is_less, "{a} and {b}");
        }
    }

    #[test]
    fn rpm_versions_are_ordered_as_by_rpm() {
        let versions: Vec<&str> = TRICKY.into_iter().chain(["1.0^git1-1", "1_0-1"]).collect();
        let pairs: Vec<_> = versions.iter().flat_map(|a| versions.iter().map(move |b| (a, b))).collect();
        let script: String =
            pairs.iter().map(|(a, b)| format!("print(rpm.vercmp('{a}', '{b}') .. ' ')")).collect();
        let output = Command::new("rpm").args(["--eval", &format!("%{{lua:{script}}}")]).output().unwrap();
        let theirs: Vec<i8> = String::from_utf8(output.stdout)
            .unwrap()
            .split_whitespace()
            .map(|order| order.parse().unwrap())
            .collect();
        assert_eq!(pairs.iter().map(|(a, b)| rpm(a, b) as i8).collect::<Vec<_>>(), theirs);
    }
}
