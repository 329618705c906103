from psd_torch.cli.main import train

if __name__ == "__main__":
    train()
