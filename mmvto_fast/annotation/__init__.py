"""Makes from plain photos what the model needs: keypoints, parse maps, masks and matched pairs."""
