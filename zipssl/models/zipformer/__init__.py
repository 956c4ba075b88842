"""The Zipformer2 encoder, its front ends and its regularisers."""
