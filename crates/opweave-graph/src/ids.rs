//! Dense ids: positions in one graph, fit to index a `Vec` of the caller's own.

macro_rules! dense_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(u32);

        impl $name {
            /// The id at this position. It has meaning only for a graph that is large enough.
            #[inline]
            pub fn from_index(index: usize) -> Self {
                Self(u32::try_from(index).unwrap_or(u32::MAX))
            }

            /// The position, counted from 0.
            #[inline]
            pub fn index(self) -> usize {
                self.0 as usize
            }
        }
    };
}

dense_id! {
    /// A task, by its position in the graph's list.
    TaskId
}

dense_id! {
    /// An actor, by its rank.
    ActorId
}

dense_id! {
    /// A collective, by its position in the graph's list.
    CollectiveId
}
