#[tokio::test]
#[ignore = "needs Podman"]
async fn podman_conforms() {
    crate::conforms().await;
}

#[tokio::test]
#[ignore = "needs Podman"]
async fn the_log_holds_no_secret() {
    crate::logging::the_log_holds_no_secret().await;
}
