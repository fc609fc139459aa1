//! A mutating fuzzer that needs no nightly compiler. It is guided by what the parser answers, not
//! by coverage: an input that draws a new kind of answer is kept, and mutated further.

use std::cell::Cell;
use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use crate::Dice;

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
    std::env::var(name).ok().and_then(|own| own.parse().ok()).unwrap_or(usual)
}

fn mutate(dice: &mut Dice, input: &mut Vec<u8>, kept: &[Vec<u8>]) {
    let start = dice.below(input.len() + 1);
    let is_word = |byte: &&u8| byte.is_ascii_alphanumeric() || b"-./".contains(byte);
    let word = input[start..].iter().take_while(is_word).count();
    let length = *[0, 1, word, word, dice.below(64)].get(dice.below(5)).unwrap_or(&0);
    let end = input.len().min(start + length);
    let piece = match dice.below(6) {
        0 => vec![dice.below(256) as u8],
        1 => input[start..end].repeat(*dice.pick(&[2, 3, 200])),
        2 | 3 => dice.pick(&AWKWARD).as_bytes().into(),
        _ => {
            let other = dice.pick(kept);
            let from = dice.below(other.len() + 1);
            other[from..].iter().take(1 + dice.below(40)).copied().collect()
        }
    };
    input.splice(start..end, piece);
    input.truncate(MAX_BYTES);
}

/// Gives `parse` mutations of `samples`, and fails if it panics. It answers with its complaint, or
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
    let mut dice = Dice(setting("FARSIDE_FUZZ_SEED", 0) as u64);
    let (mut kept, mut kinds) =
        (Vec::from_iter(samples.iter().map(|own| own.as_ref().to_vec())), HashSet::new());
    let rounds = rounds * setting("FARSIDE_FUZZ_TIMES", 1);
    for _ in 0..rounds {
        // Most of what is kept is broken, and what is sound leads deeper.
        let among = *dice.pick(&[samples.len(), kept.len()]);
        let mut input = dice.pick(&kept[..among]).clone();
        (0..*dice.pick(&[1, 1, 2, 5])).for_each(|_| mutate(&mut dice, &mut input, &kept));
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
