//! A mutating fuzzer that needs no nightly compiler. It is guided by what the parser answers, not
//! by coverage: an input that draws a new kind of answer is kept, and mutated further.

use std::cell::Cell;
use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::SeededRng;

const MAX_BYTES: usize = 16 << 10;
const MAX_KEPT: usize = 2000;
const AWKWARD: [&str; 30] = [
    "",
    "0",
    "-1",
    "18446744073709551616",
    "4294967295",
    "1e999",
    "null",
    "true",
    "~",
    "[]",
    "{}",
    "[[1]]",
    "\"",
    "'",
    "\\",
    "\n",
    "\r",
    "\0",
    "\u{feff}",
    "é",
    "𝄞",
    "..",
    "../",
    "/",
    "*a",
    "&a ",
    "---\n",
    "- ",
    ": ",
    "=",
];

thread_local! {
    /// A runtime swallows its tasks' panics, and they count too.
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

fn setting(name: &str, usual: usize) -> usize {
    std::env::var(name).ok().and_then(|text| text.parse().ok()).unwrap_or(usual)
}

fn mutate(rng: &mut SeededRng, input: &mut Vec<u8>, kept: &[Vec<u8>]) {
    let start = rng.below(input.len() + 1);
    let is_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-./".contains(byte);
    let word = input[start..].iter().take_while(is_word).count();
    let length = *[0, 1, word, word, rng.below(64)].get(rng.below(5)).unwrap_or(&0);
    let end = input.len().min(start + length);
    let piece = match rng.below(6) {
        0 => vec![rng.below(256) as u8],
        1 => input[start..end].repeat(*rng.pick(&[2, 3, 200])),
        2 | 3 => rng.pick(&AWKWARD).as_bytes().into(),
        _ => {
            let other = rng.pick(kept);
            let from = rng.below(other.len() + 1);
            other[from..].iter().take(1 + rng.below(40)).copied().collect()
        }
    };
    input.splice(start..end, piece);
    input.truncate(MAX_BYTES);
}

/// Gives `parse` mutations of `samples`, and fails if it panics. It answers with its error, or
/// with any word for success.
///
/// `FARSIDE_FUZZ_TIMES` multiplies `rounds`, and `FARSIDE_FUZZ_SEED` picks other inputs.
pub fn fuzz(rounds: usize, samples: &[impl AsRef<[u8]>], parse: impl Fn(&[u8]) -> String) {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            HAS_PANICKED.set(true);
            usual(panic);
        }));
    });
    let mut rng = SeededRng(setting("FARSIDE_FUZZ_SEED", 0) as u64);
    let mut kept = Vec::from_iter(samples.iter().map(|text| text.as_ref().to_vec()));
    let mut kinds = HashSet::new();
    let rounds = rounds * setting("FARSIDE_FUZZ_TIMES", 1);
    for _ in 0..rounds {
        // Most of what is kept is broken, and what is sound leads deeper.
        let among = *rng.pick(&[samples.len(), kept.len()]);
        let mut input = rng.pick(&kept[..among]).clone();
        (0..*rng.pick(&[1, 1, 2, 5])).for_each(|_| mutate(&mut rng, &mut input, &kept));
        let answer = panic::catch_unwind(AssertUnwindSafe(|| parse(&input))).unwrap_or_default();
        assert!(!HAS_PANICKED.take(), "it panics on b\"{}\"", input.escape_ascii());
        // Without what it quotes of the input.
        let words = answer.split(['"', '`']).step_by(2).flat_map(str::chars);
        if kinds.insert(String::from_iter(words.filter(char::is_ascii_lowercase)))
            && kept.len() < MAX_KEPT
        {
            kept.push(input);
        }
    }
    assert!(kinds.len() > 1, "every input drew the same answer, so none got far");
    eprintln!("{rounds} inputs drew {} kinds of answer", kinds.len());
}

#[cfg(test)]
mod tests {
    #[test]
    #[should_panic(expected = "it panics on")]
    fn it_finds_a_slice_that_cuts_a_character() {
        super::fuzz(1000, &["name=value"], |input| {
            String::from_utf8_lossy(input).split_at(1).0.into()
        });
    }
}
