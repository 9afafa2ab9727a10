//! Random numbers that are the same on every machine.
//!
//! Every rank must reach the same plan. So the searches use no `exp` or `ln`, whose last bits
//! differ between maths libraries, and no generator that a dependency's update could change.

/// SplitMix64.
pub(crate) struct Random(u64);

impl Random {
    pub(crate) fn new() -> Self {
        Self(0)
    }

    #[inline]
    pub(crate) fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// From 0 up to 1.
    #[inline]
    pub(crate) fn fraction(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1_u64 << 53) as f64
    }

    /// Close to exponential: each further unit is half as likely as the one before.
    #[inline]
    pub(crate) fn halving(&mut self) -> f64 {
        let bits = self.bits();
        f64::from(bits.trailing_zeros()) + (bits >> 40) as f64 / f64::from(1 << 24)
    }
}
