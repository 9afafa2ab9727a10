//! The two calls that carry a container's variables, and so its secrets.
//!
//! bollard writes each JSON body that it sends or decodes to `log`, which cannot be muted for one
//! call. It logs no stream of bytes, so these bodies travel as such.

use bollard::errors::Error as Fault;
use bollard::models::{ContainerCreateBody, ContainerCreateResponse, ContainerInspectResponse};
use bollard::query_parameters::CreateContainerOptions;
use bollard::{BollardRequest, Docker, body_stream};
use futures::{TryStreamExt, stream};

pub(crate) async fn create(
    api: &Docker,
    name: &str,
    body: &ContainerCreateBody,
) -> Result<ContainerCreateResponse, Fault> {
    let json = serde_json::to_vec(body)?;
    let with_body = move |mut request: BollardRequest| {
        (request.headers_mut()).insert("content-length", json.len().into());
        *request.body_mut() = body_stream(stream::iter([json.clone().into()]));
        request
    };
    let options = CreateContainerOptions {
        name: Some(name.to_owned()),
        ..Default::default()
    };
    let api = api.clone().with_request_modifier(with_body);
    (api.create_container(Some(options), ContainerCreateBody::default())).await
}

/// bollard has no call for any path, so this sends a download to the path of the details.
pub(crate) async fn inspect(api: &Docker, name: &str) -> Result<ContainerInspectResponse, Fault> {
    let to_details = |mut request: BollardRequest| {
        if let Some((container, _)) = request.uri().to_string().rsplit_once('/')
            && let Ok(details) = format!("{container}/json").parse()
        {
            *request.uri_mut() = details;
        }
        request
    };
    let api = api.clone().with_request_modifier(to_details);
    let parts = api.download_from_container(name, None);
    let json: Vec<u8> = parts.map_ok(|part| part.to_vec()).try_concat().await?;
    Ok(serde_json::from_slice(&json)?)
}
