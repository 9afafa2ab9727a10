//! How much of the GPU's memory is taken.

use std::sync::Mutex;

use crate::setting;

pub(crate) static ROOM: Mutex<Room> = Mutex::new(Room { taken: 0, kept: 0 });

pub(crate) struct Room {
    taken: usize,
    /// Of that, what the pool holds unused.
    kept: usize,
}

impl Room {
    /// Says whether there was so much.
    pub(crate) fn take(&mut self, len: usize, from_pool: bool) -> bool {
        let reused = if from_pool { len.min(self.kept) } else { 0 };
        let taken = self.taken + len - reused;
        let fits = setting("STAND_IN_MEMORY").is_none_or(|all| taken <= all);
        if fits {
            (self.taken, self.kept) = (taken, self.kept - reused);
        }
        fits
    }

    pub(crate) fn give_back(&mut self, len: usize, to_pool: bool) {
        match to_pool {
            true => self.kept += len,
            false => self.taken -= len,
        }
    }

    pub(crate) fn trim(&mut self) {
        self.taken -= std::mem::take(&mut self.kept);
    }
}
