//! A call to S3, and what to tell the user if it fails.

use std::error::Error as StdError;
use std::iter;

use aws_credential_types::provider::error::CredentialsError;
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};
use opweave_backend::calls::traced;
use opweave_backend::{Error, ErrorKind, Result};

use crate::{Address, muted};

pub(crate) trait Call<T> {
    /// `action` is the call's name in IAM.
    async fn call(self, action: &str, bucket: &Address) -> Result<T>;
}

impl<T, E, F> Call<T> for F
where
    F: Future<Output = Result<T, SdkError<E, HttpResponse>>>,
    E: ProvideErrorMetadata + StdError + 'static,
{
    async fn call(self, action: &str, bucket: &Address) -> Result<T> {
        // The SDK's futures are large.
        let sent = Box::pin(muted(self));
        let answer = async { sent.await.map_err(|it| explain(action, bucket, &it)) };
        traced(&format!("AWS: {action} in {bucket}"), answer).await
    }
}

/// Only a refusal's code is quoted, since its text may hold the session's token.
pub(crate) fn explain<E: ProvideErrorMetadata + StdError + 'static>(
    action: &str,
    bucket: &Address,
    error: &SdkError<E, HttpResponse>,
) -> Error {
    let chain = || iter::successors(Some(error as &(dyn StdError + 'static)), |&it| it.source());
    let failed =
        |kind, why: &str| Error::new(kind, format_args!("{action} failed in {bucket}: {why}"));
    let status = error.raw_response().map(|it| it.status().as_u16());
    match (status, error.code().unwrap_or("no reason is given")) {
        _ if chain().any(|it| it.is::<CredentialsError>()) => {
            failed(ErrorKind::Denied, "no AWS credentials were found")
                .with_hint("set AWS_PROFILE, or renew a session with `aws login`")
        }
        (_, "NoSuchBucket") => failed(ErrorKind::Invalid, "there is no such bucket"),
        (_, code @ "AccessDenied") => {
            failed(ErrorKind::Denied, code).with_hint(format_args!("allow the IAM action {action}"))
        }
        (Some(401 | 403), code) => failed(ErrorKind::Denied, code),
        (Some(..500), code) => failed(ErrorKind::Other, code),
        (Some(_), code) => failed(ErrorKind::Unavailable, code),
        (None, _) => {
            let innermost = chain().last().map(ToString::to_string);
            failed(ErrorKind::Unavailable, &innermost.unwrap_or_default())
        }
    }
}
