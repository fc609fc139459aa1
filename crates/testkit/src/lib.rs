//! What tests share: a seeded random generator, a fuzzer, and a guard against panics in tasks.

mod fuzz;
mod panics;

pub use fuzz::fuzz;
pub use panics::PanicGuard;

/// SplitMix64, as a library's generator may change between its versions, and a seed must not.
pub struct SeededRng(pub u64);

impl SeededRng {
    /// `bound` must not be 0.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ (mixed >> 31)) % bound as u64) as usize
    }

    pub fn pick<'a, T>(&mut self, all: &'a [T]) -> &'a T {
        &all[self.below(all.len())]
    }
}
