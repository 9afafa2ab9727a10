//! The fuzzer's bytes as choices.

/// One byte makes one choice, so that a small mutation is a small change. Past the end, all are 0.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    /// A number below `count`, which is at least 1.
    pub fn below(&mut self, count: usize) -> usize {
        self.0
            .split_off_first()
            .map_or(0, |&byte| usize::from(byte) % count)
    }

    /// True about once in `times`.
    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    /// At most `most` characters of any kind.
    pub fn text(&mut self, most: usize) -> String {
        let length = self.below(most + 1).min(self.0.len());
        String::from_utf8_lossy(self.0.split_off(..length).unwrap_or_default()).into_owned()
    }
}
