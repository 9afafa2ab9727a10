//! What opweave's own host transports share. None of it is public API: it may change in any release.

use bytesize::ByteSize;
pub use opweave_meet::Birthplace;

use crate::error::{Error, ErrorKind, Result};
pub use crate::tensor::INLINE_BYTES;
pub use crate::tensor::layout::{decode_layout, encode_layout};
pub use crate::tensor::loan::{Heap, Lender, Loan, LoanMut};
use crate::tensor::{Layout, Tensor};
pub use crate::transport::spin::Spin;

/// The most tensors in one message.
pub const MAX_TENSORS: usize = 1 << 20;

/// A tensor whose elements are `loan`.
#[inline]
pub fn lent_tensor(layout: Layout, loan: Loan) -> Result<Tensor> {
    Tensor::from_loan(layout, loan)
}

/// The loan that holds `tensor`'s elements, if they are lent.
#[inline]
pub fn loan_of(tensor: &Tensor) -> Option<&Loan> {
    tensor.loan()
}

/// The error for `wanted` bytes that do not fit in a pool of `limit`, of which some are `in_use`.
#[cold]
pub fn past_pool_limit(wanted: usize, in_use: usize, limit: usize) -> Error {
    let size = |bytes: usize| ByteSize::b(bytes as u64);
    let beside = match in_use {
        0 => String::new(),
        _ => format!(", beside the {} that are unread or kept,", size(in_use)),
    };
    let (wanted, limit) = (size(wanted), size(limit));
    let message = format_args!(
        "{wanted}{beside} is past the pool limit of {limit}\nhint: OPWEAVE_POOL_LIMIT raises it"
    );
    Error::new(ErrorKind::Limit, message)
}
