//! Every choice that a run makes, drawn from its seed.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use fastrand::Rng;

thread_local!(static RNG: RefCell<Rng> = const { RefCell::new(Rng::with_seed(0)) });

pub fn seed(seed: u64) {
    RNG.set(Rng::with_seed(seed));
}

pub fn in_range(range: RangeInclusive<u64>) -> u64 {
    RNG.with_borrow_mut(|rng| rng.u64(range))
}

/// Up to `max`, with each order of magnitude as likely as the next.
pub fn spread(max: u64) -> u64 {
    let halvings = in_range(0..=max.max(1).ilog2().into());
    in_range(max >> (halvings + 1)..=max >> halvings)
}

pub fn chance(percent: u64) -> bool {
    in_range(0..=99) < percent
}

pub fn pick<T: Clone>(choices: &[T]) -> T {
    choices[in_range(0..=choices.len() as u64 - 1) as usize].clone()
}

pub fn shuffled<T>(mut items: Vec<T>) -> Vec<T> {
    RNG.with_borrow_mut(|rng| rng.shuffle(&mut items));
    items
}

/// Takes the place of the C library's, which the standard library and `rand` both allow for. Hash
/// maps, `select!` and openraft seed themselves from it, and so behave the same in every process.
///
/// # Safety
///
/// `buffer` has room for `size_bytes`.
#[expect(unsafe_code)]
#[unsafe(no_mangle)]
unsafe extern "C" fn getrandom(buffer: *mut u8, size_bytes: usize, _flags: u32) -> isize {
    // SAFETY: the caller has promised the room.
    unsafe { buffer.write_bytes(0x5e, size_bytes) };
    size_bytes as isize
}
