//! Where the AWS region and credentials come from. What the file names is the only source asked.

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials;
use aws_credential_types::provider::SharedCredentialsProvider;
use aws_smithy_http_client::tls::Provider;
use aws_smithy_http_client::tls::rustls_provider::CryptoMode;

use crate::config::AwsSettings;
use crate::error::{Error, Result};

pub(super) async fn resolve(settings: &AwsSettings) -> Result<(Region, SharedCredentialsProvider)> {
    let client = aws_smithy_http_client::Builder::new()
        .tls_provider(Provider::Rustls(CryptoMode::Ring))
        .build_https();
    let config = ProviderConfig::without_region()
        .with_behavior_version(Some(BehaviorVersion::latest()))
        .with_http_client(client.clone());
    let region = region(settings, &config).await?;
    let source = source(settings, config, &region).await;
    let Some(role) = &settings.role_arn else {
        return Ok((region, source));
    };
    let mut sts = aws_config::defaults(BehaviorVersion::latest())
        .http_client(client)
        .region(region.clone())
        .credentials_provider(source);
    if let Some(profile) = &settings.profile {
        sts = sts.profile_name(profile);
    }
    let role = AssumeRoleProvider::builder(role)
        .session_name("walroute")
        .configure(&sts.load().await);
    Ok((region, SharedCredentialsProvider::new(role.build().await)))
}

async fn region(settings: &AwsSettings, config: &ProviderConfig) -> Result<Region> {
    let mut profile = ProfileFileRegionProvider::builder().configure(config);
    if let Some(name) = &settings.profile {
        profile = profile.profile_name(name);
    }
    let mut chain = RegionProviderChain::first_try(settings.region.clone().map(Region::new))
        .or_else(EnvironmentVariableRegionProvider::new())
        .or_else(profile.build());
    if settings.keys.is_none() && settings.profile.is_none() {
        chain = chain.or_else(ImdsRegionProvider::builder().configure(config).build());
    }
    chain.region().await.ok_or_else(|| {
        Error::usage("cannot tell the AWS region from the cluster's URL or the environment")
            .with_help("set `target.auth.region` or AWS_REGION")
    })
}

async fn source(
    settings: &AwsSettings,
    config: ProviderConfig,
    region: &Region,
) -> SharedCredentialsProvider {
    if let Some(keys) = &settings.keys {
        let token = keys
            .session_token
            .as_ref()
            .map(|token| token.expose().trim().to_owned());
        return SharedCredentialsProvider::new(Credentials::new(
            keys.access_key_id.trim(),
            keys.secret_access_key.expose().trim(),
            token.filter(|token| !token.is_empty()),
            None,
            "target.auth",
        ));
    }
    let config = config.with_region(Some(region.clone()));
    match &settings.profile {
        // In the default chain, keys in the environment would win over the profile.
        Some(name) => SharedCredentialsProvider::new(
            ProfileFileCredentialsProvider::builder()
                .configure(&config)
                .profile_name(name)
                .build(),
        ),
        None => SharedCredentialsProvider::new(
            DefaultCredentialsChain::builder()
                .configure(config)
                .region(region.clone())
                .build()
                .await,
        ),
    }
}
